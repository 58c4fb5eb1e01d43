"""Pipeline and tensor splits follow the plain PyTorch loop."""

import pytest
import torch

from support.reference import assert_follows, load_model, mean_loss, read_metrics
from support.splits import layout, meanings_in, reference, train
from support.tiny import make_rows, save_rows

ADAM = {"optimizer": "adamw", "lr": 1e-3}
ROUNDING = {"loss": 5e-3, "norm": 1e-2, "weights": 8e-3}  # of 16 bits


@pytest.fixture(scope="module")
def meaning_of(tmp_path_factory):
    return meanings_in(tmp_path_factory.mktemp("inputs"))


def case(model, changes=None, **split):
    name = "-".join([model, *(f"{key}{value}" for key, value in split.items())])
    return pytest.param(model, changes or {}, layout(**split), id=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes", "split"),
    [
        case("gpt2", {"clip": 0.01, "lr": 10.0}, pipeline=2),
        case("gpt_neox", pipeline=3),
        case("tied", ADAM, pipeline=2, data=2, zero=1),
        case("untied", tensor=3),
        case("tied", tensor=2, data=2),
        case("qwen3", tensor=2, data=2, zero=2, sequence=True),
        case("mistral", pipeline=2, tensor=2, zero=1),
        case("qwen2", pipeline=2, tensor=2, sequence=True),
        case("gemma2", pipeline=2, tensor=2),
    ],
)
def test_split_follows_the_plain_loop(meaning_of, tmp_path, model, changes, split):
    meaning = meaning_of(model).but(**changes)
    expected = reference(meaning)
    assert min(expected.norms) > meaning.clip, "clipping must be active"
    held_out = make_rows(5, seed=1)
    evaluation = [f"data.eval={save_rows(tmp_path / 'eval.jsonl', held_out)}", "eval.every=2"]
    run = train(meaning, tmp_path / "run", *split, *evaluation)
    assert_follows(run.dir, expected)
    loss, _ = mean_loss(load_model(run.dir / "model"), held_out)
    assert read_metrics(run.dir)[-1]["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.slow
def test_lengths_may_rise_and_fall_between_micro_batches(meaning_of, tmp_path):
    rows = [row for n in (9, 17, 5, 23) for row in make_rows(1, n, shortest=n, longest=n)]
    data = save_rows(tmp_path / "rows.jsonl", rows)
    meaning = meaning_of("untied").but(data=data, global_batch=3)
    run = train(meaning, tmp_path / "run", *layout(pipeline=2), "train.micro_batch=1")
    assert_follows(run.dir, reference(meaning))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "options"),
    [
        (layout(pipeline=2), "model.attention=eager plugins.recompute.scope=attention"),
        (layout(pipeline=2, tensor=2, sequence=True), "plugins.recompute.scope=layer"),
    ],
    ids=["pipeline-eager", "sequence-sdpa"],
)
def test_packed_rows_stay_apart_with_recompute(meaning_of, tmp_path, split, options):
    # One step holds every row, so packing leaves the meaning as it is.
    meaning = meaning_of("qwen3").but(global_batch=16, steps=2)
    packed = ["data.pack=true", "data.seq_len=49", "plugins.recompute.enabled=true"]
    run = train(meaning, tmp_path, *split, *packed, *options.split())
    assert run.summary["data"]["train"]["rows"] < 8
    assert_follows(run.dir, reference(meaning))


@pytest.mark.slow
def test_a_run_resumes_in_any_other_split(meaning_of, tmp_path):
    meaning = meaning_of("qwen3").but(steps=6, **ADAM)
    legs = {
        2: layout(tensor=2),
        3: layout(tensor=2),
        4: layout(pipeline=3),
        5: layout(),
        6: layout(pipeline=2, tensor=2, zero=1),
    }
    for steps, split in legs.items():
        train(meaning.but(steps=steps), tmp_path, *split)
    assert_follows(tmp_path, reference(meaning), weights=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [layout(tensor=2), layout(pipeline=2, tensor=2), layout(pipeline=2, zero=1)],
    ids=["tensor", "both", "pipeline-zero1"],
)
def test_bf16_follows_to_its_own_rounding(meaning_of, tmp_path, split):
    meaning = meaning_of("tied").but(**ADAM)
    run = train(meaning, tmp_path, *split, "train.precision=bf16")
    assert_follows(run.dir, reference(meaning), **ROUNDING)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "split",
    [layout(pipeline=2), layout(pipeline=2, zero=1), layout(tensor=2, sequence=True)],
)
def test_cuda_follows_the_plain_loop(meaning_of, tmp_path, split, precision):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    meaning = meaning_of("tied").but(**ADAM)
    run = train(meaning, tmp_path, *split, f"train.precision={precision}")
    assert_follows(run.dir, reference(meaning), **({} if precision == "fp32" else ROUNDING))
