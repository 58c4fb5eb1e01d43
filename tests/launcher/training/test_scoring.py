"""`eval.metrics`."""

import pytest
import sacrebleu
from transformers import AutoTokenizer

from isotrain import UserError
from isotrain.config.metrics import METRICS
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.adapting import command
from support.reference import load_model, read_metrics
from support.tiny import save_rows

SCORED = ("eval.metrics=[chrf,exact_match]", "eval.max_tokens=8", "eval.generation_batch=2")
PAIRS = [{"prompt": "ab" * n + ":", "completion": "xyz"[n % 3] * (1 + n % 4)} for n in range(1, 8)]


def keys(line):
    return {key: value for key, value in line.items() if "chrf" in key or "exact" in key}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One set has fewer batches than there are ranks, and the other an odd number."""
    folder = tmp_path_factory.mktemp("pairs")
    many, one = (save_rows(folder / f"{n}.jsonl", PAIRS[:n]) for n in (5, 1))
    data = (
        f"data.train={save_rows(folder / 'all.jsonl', PAIRS)}",
        f"data.eval={{many:{many},one:{one}}}",
    )
    return (*data, "train.steps=16", "eval.every=8", "optimizer.lr=2e-2")


@pytest.fixture(scope="module")
def run(job):
    return tiny_run(*job, *SCORED)


@pytest.mark.slow
def test_the_scores_are_those_of_the_exported_model(run, job, capsys):
    model, tokenizer = (
        load_model(run.dir / "model"),
        AutoTokenizer.from_pretrained(run.dir / "model"),
    )
    texts = []
    for pair in PAIRS[:5]:
        ids = tokenizer(pair["prompt"], return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True).strip())
    replies, last = [pair["completion"] for pair in PAIRS[:5]], read_metrics(run.dir)[-1]
    assert 0 < last["eval_chrf/many"] < 100
    assert last["eval_chrf/many"] == pytest.approx(sacrebleu.corpus_chrf(texts, [replies]).score)
    both = sacrebleu.corpus_chrf(texts + texts[:1], [replies + replies[:1]])
    assert last["eval_chrf"] == pytest.approx(both.score)
    assert last["eval_exact_match/many"] == sum(map(str.__eq__, texts, replies)) / 5

    assert keys(command(capsys, "eval", run.dir)[0]) == keys(last)
    assert keys(command(capsys, "eval", run.dir, "data.pack=true")[0]) == keys(last)
    (first,) = command(capsys, "eval", run.dir, "eval.scored=1")
    assert first["eval_chrf/many"] == last["eval_chrf/one"]
    unscored = read_metrics(tiny_run(*job).dir)
    assert [line["loss"] for line in unscored] == [line["loss"] for line in read_metrics(run.dir)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [LAYOUTS[0], *LAYOUTS[2:4], "cluster.devices=4 parallel.tensor=2"]
)
def test_every_layout_gives_the_same_scores(run, job, layout):
    split = tiny_run(*job, *SCORED, *layout.split())
    assert list(map(keys, read_metrics(split.dir))) == list(map(keys, read_metrics(run.dir)))


@pytest.mark.slow
def test_keep_best_judges_by_a_score_and_verify_knows_it(job):
    best = ("plugins.keep_best.enabled=true", "plugins.keep_best.metric=eval_chrf")
    words = (*job, *SCORED, *best, "eval.every=2")
    run = tiny_run(*words)
    scored = [line for line in read_metrics(run.dir) if "eval_chrf" in line]
    assert run.summary["model_step"] == max(scored, key=lambda line: line["eval_chrf"])["step"]
    assert set(check_layouts(*words, layouts=LAYOUTS[:1]).values()) == {"matches"}


@pytest.mark.parametrize(
    ("metric", "text", "reference", "expected"),
    [
        ("bleu", "the cat sat on the mat", "the cat sat on the mat", 100),
        ("ter", "the dog sat down", "the cat sat down", 25),
        ("rouge", "a c b", "a b c", 2 / 3),
        ("rouge1", "Кошка спит", "кошка ест", 0.5),
        ("rouge2", "我爱猫", "我爱狗", 0.5),
        ("exact_match", "Blue", "blue", 0),
    ],
)
def test_a_metric(metric, text, reference, expected):
    assert METRICS[metric].score([text], [reference]) == pytest.approx(expected)


JUDGE = "eval.every=1 plugins.early_stop.enabled=true plugins.early_stop.metric="


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval.metrics=[blue]", "blue is unknown. Use bleu"),
        ("eval.max_tokens=9", "no effect without eval.metrics"),
        ("eval.metrics=[bleu] data.eval=null", "Set data.eval"),
        ("eval.metrics=[bleu] data.train_on_prompts=true", "finds no prompts"),
        ("eval.metrics=[bleu] cluster.devices=2 parallel.pipeline=2", "under parallel.pipeline"),
        (
            f"eval.metrics=[bleu] {JUDGE}eval_bleu plugins.early_stop.goal=min",
            "worst eval_bleu. Set plugins.early_stop.goal=max",
        ),
        (f"eval.metrics=[ter] {JUDGE}eval_ter/news", "is not measured. Use eval_ter"),
        (f"{JUDGE}eval_bleu", r"with eval.metrics=\[bleu\]"),
        pytest.param(
            "eval.metrics=[bleu] data.eval=builtin:python-docs data.pack=true",
            "needs prompts with replies",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        tiny_run(*words.split())
