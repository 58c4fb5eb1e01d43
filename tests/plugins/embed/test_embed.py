import json
import math

import numpy as np
import pandas
import pytest
import torch

import isotrain
from isotrain import Row
from isotrain.cli.main import main
from isotrain.testing import check_layouts
from isotrain_plugins.embed import Embed, losses
from isotrain_plugins.embed.pooling import pooled
from support.adapting import LORA, command, refusal
from support.encoders import rows_of, save_encoder, save_records, texts, words_for

TWO = "cluster.devices=2"
ZERO3 = f"{TWO} parallel.zero=3 deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
QUERIES, POSITIVES, NEGATIVES = texts(12, 1, 8), texts(12, 2), texts(12, 3)
TRIPLES = [
    {"anchor": a, "positive": p, "negative": n}
    for a, p, n in zip(QUERIES, POSITIVES, NEGATIVES, strict=True)
]
SCORED = [
    {"sentence1": a, "sentence2": p, "score": n % 4 * 1.5}
    for n, (a, p) in enumerate(zip(QUERIES, POSITIVES, strict=True))
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def uneven(tmp_path):
    records = [row | {"negative": NEGATIVES[n : n + n % 3]} for n, row in enumerate(TRIPLES)]
    return save_records(tmp_path / "uneven.jsonl", records)


@pytest.mark.parametrize(
    ("mode", "skipped", "expected"),
    [
        ("cls", 0, 1),
        ("lasttoken", 0, 6),
        ("mean", 0, 3),
        ("mean", 1, 4),
        ("max", 0, 6),
        ("weightedmean", 0, 23 / 6),
        ("mean_sqrt_len_tokens", 0, 9 / 3**0.5),
    ],
)
def test_pooling_finds_the_text_on_either_side_of_its_padding(mode, skipped, expected):
    states = torch.tensor([[9.0, 9, 1, 2, 6], [1, 2, 6, 9, 9]])[..., None]
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    assert pooled(states, mask, mode, [skipped] * 2)[:, 0].tolist() == pytest.approx([expected] * 2)


def row_of(*ids, roles=(0, 1, 2)):
    values = [value for role in roles[: len(ids)] for value in (role, 0, 0)]
    return Row(np.array(ids), np.zeros(len(ids), np.int64), (1,) * len(ids), tuple(values))


def unit_vectors(rows):
    return torch.eye(9)[np.concatenate([row.input_ids for row in rows])]


@pytest.mark.parametrize("at_once", [1, 1000])
def test_a_copy_of_a_positive_or_of_the_query_is_no_negative(monkeypatch, at_once):
    monkeypatch.setattr(losses, "SCORES_AT_ONCE", at_once)
    rows = [row_of(0, 1), row_of(2, 1, 3), row_of(0, 4), row_of(5, 6, 5)]
    found = Embed("embed").loss_from_batch(unit_vectors(rows), rows)["loss"]
    # All the cosines that count are 0, so a loss is the logarithm of its number of candidates.
    assert found.exp().tolist() == pytest.approx([4, 5, 4, 5])


def test_the_scores_of_a_held_out_set_by_hand():
    rows = [row_of(0, 2, 3), row_of(1, 3, 4, roles=(0, 1, 1))]
    angles = torch.tensor([0.0, 0.3, 0.1, 1.0, 0.1, 0.9])
    vectors = torch.stack([angles.cos(), angles.sin()], 1)
    task = Embed("embed")
    second = 1 / math.log2(3)
    assert task.metrics(task.sums_over_set(vectors, rows), 2) == pytest.approx(
        {
            "recall@1": (0 + 0.5) / 2,
            "recall@10": 1,
            "mrr@10": (0.5 + 1) / 2,
            "ndcg@10": (second + 1.5 / (1 + second)) / 2,
        }
    )


def test_negatives_are_read_as_every_tool_writes_them(base, tmp_path, capsys):
    query, positive, negatives = "ba", "ca", ["da de", "[1] fa", "ga"]
    numbered = {f"Negative_{n}": text for n, text in zip((1, 2, 10), negatives, strict=True)}
    spellings = [
        {"anchor": query, "positive": positive, "negative": negatives},
        {"query": query, "pos": [positive], "neg": negatives},
        {"query": query, "answer": positive, **dict(reversed(numbered.items())), "negative_3": ""},
    ]
    files = [save_records(tmp_path / f"{n}.jsonl", [r]) for n, r in enumerate(spellings)]
    for name, cell in (("list", negatives), ("array", np.array(negatives))):
        files.append(tmp_path / f"{name}.csv")
        pandas.DataFrame([spellings[0] | {"negative": cell}]).to_csv(files[-1], index=False)
    first, *others = (rows_of(capsys, *words_for("embed", base, file)) for file in files)
    assert first[0]["segments"] == [3, 3, 4, 6, 3] and all(rows == first for rows in others)


def test_labels_that_may_be_nli_classes_need_the_users_word(base, tmp_path, capsys):
    def pairs(*labels):
        records = [{"sentence1": "ba", "sentence2": "ca", "label": label} for label in labels]
        return words_for("embed", base, save_records(tmp_path / "pairs.jsonl", records))

    assert "data.columns.score=label" in refusal(capsys, "data", *pairs(0, 1, -1, 2))
    rows = rows_of(capsys, *pairs(0, 1, 2), "data.columns.score=label")
    assert sorted(row["values"][2] for row in rows) == [0, 1, 2]
    assert len(rows_of(capsys, *pairs(0, 1, 2, 2.5))) == 4


def test_max_negatives_spares_the_positives(base, tmp_path, capsys):
    record = {"query": "ba", "pos": ["ca", "da"], "neg": ["fa", "ga"]}
    words = words_for("embed", base, save_records(tmp_path / "one.jsonl", [record]))
    (row,) = rows_of(capsys, *words, "task.max_negatives=1")
    assert row["values"][::3] == [0, 1, 1, 2]
    assert main(["data", *words]) == 0
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith("target")]
    roles = ["query", "positive", "positive", "negative", "negative"]
    assert shown == [f"target: ⟦{role}⟧" for role in roles]


@pytest.mark.slow
def test_a_held_out_record_keeps_more_texts_than_any_training_record_has(base, tmp_path):
    pairs = [{"anchor": a, "positive": p} for a, p in zip(QUERIES, POSITIVES, strict=True)]
    data = save_records(tmp_path / "pairs.jsonl", pairs)
    held_out = save_records(tmp_path / "held.jsonl", [{"query": "ba", "pos": NEGATIVES[:4]}])
    words = words_for("embed", base, data, f"data.eval={held_out} run.dir={tmp_path}/run")
    run = isotrain.train(words)
    # All four documents are relevant, so the first of them is a quarter of what there is to find.
    assert run.metrics[-1]["eval_recall@1"] == run.evaluate()["eval_recall@1"] == 0.25


@pytest.mark.parametrize(
    ("record", "words", "message"),
    [
        ({"anchor": "ba", "positive": " "}, "", '"positive" has no text'),
        ({"premise": "ba", "hypothesis": "ca", "label": 2}, "", "fit no known shape"),
        ({"sentence1": "ba", "sentence2": "ca", "label": "neutral"}, "", "must be a number"),
        (TRIPLES[0], "task.dimensions=[64]", "at most 32"),
        (TRIPLES[0], "data.prefix=q", "task.prompts.query"),
        (TRIPLES[0], f"{TWO} parallel.pipeline=2", "the whole model"),
    ],
)
def test_what_cannot_be_trained_is_refused(base, tmp_path, capsys, record, words, message):
    data = save_records(tmp_path / "one.jsonl", [record])
    given = words_for("embed", base, data, words, f"run.dir={tmp_path}/run")
    assert message in refusal(capsys, "train", *given)


def test_a_base_with_a_dense_layer_is_refused(tmp_path, capsys, uneven):
    base = save_encoder(tmp_path / "base")
    (base / "modules.json").write_text(json.dumps([{"type": "a.Dense", "path": "2_Dense"}]))
    assert "a Dense module" in refusal(capsys, "data", *words_for("embed", base, uneven))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "records", "pooling", "layout"),
    [
        ("bert", TRIPLES, "mean", f"{ZERO3} train.micro_batch=4"),
        ("modernbert", TRIPLES, "cls", "train.micro_tokens=300 task.dimensions=[8,16]"),
        ("llama", SCORED, "lasttoken", f"{TWO} parallel.zero=2"),
    ],
)
def test_a_step_is_that_of_sentence_transformers(tmp_path, kind, records, pooling, layout):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    encoder = modules.Transformer(
        str(save_encoder(tmp_path / "raw", kind, dropout=False)), max_seq_length=24
    )
    parts = [encoder, modules.Pooling(32, pooling, include_prompt=False), modules.Normalize()]
    prompts = {"query": "q: ", "document": "# ", "other": ". "}
    model = st.SentenceTransformer(modules=parts, prompts=prompts, device="cpu")
    model.save(str(tmp_path / "base"), create_model_card=False)
    data = save_records(tmp_path / "data.jsonl", records)
    more = layout, f"train.global_batch=12 run.dir={tmp_path}/run"
    run = isotrain.train(words_for("embed", tmp_path / "base", data, *more))

    def column(name, prompt=None):
        return model.preprocess([record[name] for record in records], prompt=prompt)

    if records is SCORED:
        scores = torch.tensor([record["score"] for record in records])
        loss = losses.CoSENTLoss(model)([column("sentence1"), column("sentence2")], scores)
    else:
        criterion = losses.MultipleNegativesRankingLoss(model)
        if "dimensions" in layout:
            criterion = losses.MatryoshkaLoss(model, criterion, [32, 16, 8])
        columns = [column("anchor", "q: "), column("positive", "# "), column("negative", "# ")]
        loss = criterion(columns, None)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
    (step,) = run.metrics
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.optim.SGD(model.parameters(), 1).step()
    exported = st.SentenceTransformer(str(run.dir / "model"), device="cpu")
    assert exported.prompts == prompts and exported.max_seq_length == 24
    for encode in ("encode_query", "encode_document"):
        ours, theirs = (getattr(m, encode)(POSITIVES) for m in (exported, model))
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "layouts"),
    [
        ("", [f"{TWO} parallel.zero=1", ZERO3]),
        (f"{LORA} plugins.lora.dropout=0.1", [f"{TWO} plugins.recompute.enabled=true"]),
        pytest.param("", ["parallel.zero=2 train.precision=bf16"], marks=pytest.mark.gpu),
    ],
)
def test_layouts_follow_the_plain_loop_with_dropout(base, uneven, words, layouts):
    given = f"task=embed model.name={base} data.train={uneven} data.eval={uneven} {words}"
    assert set(check_layouts(*given.split(), layouts=layouts).values()) == {"matches"}


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_across_layouts_and_a_resume(base, uneven, tmp_path, capsys):
    more = f"train.exact=true train.global_batch=5 optimizer.lr=0.01 data.eval={uneven}"
    more += " optimizer=adamw"  # BERT's pooler gets no gradient, and so no moments of its own.

    def train(name, *words):
        return isotrain.train(
            words_for("embed", base, uneven, more, f"run.dir={tmp_path / name}", *words)
        )

    whole = train("whole", "train.steps=4")
    train("parts", "train.steps=1")
    train("parts", "train.steps=2", ZERO3)
    parts = train("parts", "train.steps=4", TWO)
    assert [m["digest"] for m in parts.metrics] == [m["digest"] for m in whole.metrics]
    (scores,) = command(capsys, "eval", parts.dir)
    logged = {key: value for key, value in whole.metrics[-1].items() if key.startswith("eval_")}
    assert "eval_ndcg@10" in logged and scores == pytest.approx(logged | {"step": 4}, rel=1e-5)


@pytest.mark.slow
def test_an_adapter_alone_gives_the_merged_vectors(base, uneven, tmp_path):
    st = pytest.importorskip("sentence_transformers")
    vectors = []
    for kind in ("model", "adapter"):
        more = LORA, f"run.export={kind} run.dir={tmp_path / kind}"
        run = isotrain.train(words_for("embed", base, uneven, *more))
        vectors.append(st.SentenceTransformer(str(run.dir / "model")).encode(POSITIVES))
    np.testing.assert_allclose(*vectors, atol=1e-5)
    assert (
        abs(
            vectors[0]
            - st.SentenceTransformer(str(base)).encode(POSITIVES, normalize_embeddings=True)
        ).max()
        > 0.01
    )


def test_a_plan_follows_the_micro_batch_and_not_the_global_one(base, capsys):
    def peak(*words):
        assert main(["plan", "--json", "task=embed", f"model.name={base}", *words]) == 0
        return json.loads(capsys.readouterr().out)["peak_bytes"]

    small, large = (peak("train.micro_batch=4", f"train.global_batch={n}") for n in (32, 1024))
    assert small == large < peak("train.micro_batch=4", "train.global_batch=32", "task.texts=6")


@pytest.mark.slow
def test_a_third_partys_loss_over_the_batch(base, uneven, tmp_path):
    (tmp_path / "spread.py").write_text(
        "from dataclasses import dataclass\n"
        "from isotrain_plugins.embed import Embed\n"
        "@dataclass(frozen=True)\n"
        "class Spread(Embed):\n"
        "    def loss_from_batch(self, outputs, rows):\n"
        "        return {'loss': (-outputs.var(0).mean()).expand(len(rows))}\n"
    )
    words = f"task={tmp_path}/spread.py:Spread", f"model.name={base}", f"data.train={uneven}"
    assert check_layouts(*words, layouts=[TWO]) == {TWO: "matches"}
