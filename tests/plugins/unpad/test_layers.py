import numpy as np
import pytest
import transformers

import isotrain
from isotrain.testing import check_layouts
from isotrain_plugins.unpad.layers import check_layers
from support.encoders import save_encoder, save_records, texts, words_for


@pytest.fixture
def judged(tmp_path):
    pairs = enumerate(zip(texts(16, 1, 6), texts(16, 2, 110), strict=True))
    records = [{"query": q, "document": d, "label": ["no", "yes"][n % 2]} for n, (q, d) in pairs]
    return save_records(tmp_path / "judged.jsonl", records)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert", "llama", "mpnet"])
def test_only_a_model_whose_attention_is_its_own_keeps_its_padding(tmp_path, kind, attention):
    asked = None if kind == "mpnet" else attention
    model = transformers.AutoModel.from_pretrained(
        save_encoder(tmp_path, kind), attn_implementation=asked
    )
    check = check_layers(model)
    assert check.ok == (kind != "mpnet"), check.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bert", "plugins.recompute.enabled=true"),
        ("modernbert", "plugins.recompute.enabled=true plugins.recompute.scope=attention"),
        ("llama", ""),
    ],
)
def test_a_run_with_dropout_is_the_same_without_its_padding(tmp_path, judged, kind, more):
    words = words_for(
        "classify",
        save_encoder(tmp_path / "base", kind),
        judged,
        "train.steps=2 optimizer.lr=0.1 train.micro_batch=8",
    )
    padded = isotrain.train([*words, "plugins.unpad.enabled=false", f"run.dir={tmp_path}/a"])
    joined = isotrain.train([*words, *more.split(), f"run.dir={tmp_path}/b"])
    for key in ("loss", "grad_norm"):
        assert [m[key] for m in joined.metrics] == pytest.approx(
            [m[key] for m in padded.metrics], rel=1e-4
        )
    report = joined.summary["plugins"]["unpad"]
    assert report["positions_computed"] < 0.8 * report["baseline"]["positions_computed"]


@pytest.mark.slow
def test_a_reranker_follows_the_plain_loop_and_loads_as_a_cross_encoder(tmp_path, judged):
    st = pytest.importorskip("sentence_transformers")
    base, more = save_encoder(tmp_path / "base"), f"task.problem=binary data.eval={judged}"
    words = f"task=classify model.name={base} data.train={judged} {more}".split()
    assert set(check_layouts(*words, layouts=["cluster.devices=2 parallel.zero=3"]).values()) == {
        "matches"
    }
    run = isotrain.train(
        words_for("classify", base, judged, more, f"optimizer.lr=0.01 run.dir={tmp_path}/run")
    )
    chances = st.CrossEncoder(str(run.dir / "model")).predict(
        list(zip(texts(16, 1, 6), texts(16, 2, 110), strict=True))
    )
    loss = -np.log(np.where(np.arange(16) % 2, chances, 1 - chances)).mean()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
