from dataclasses import replace

import pytest
import torch

import isotrain
from isotrain import UserError
from isotrain.preflight.plan.predict import Planner
from support.faults import local_plugin
from support.planning import plan_of, workload_and_layout
from support.reference import Meaning, assert_follows, assert_identical, plain_loop
from support.tiny import make_rows, save_model, save_rows

AUTO = "train.micro_batch=auto"
LONGEST = 40


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting")
    rows = [*make_rows(23), *make_rows(1, shortest=LONGEST, longest=LONGEST)]
    model, data = save_model(folder / "model"), save_rows(folder / "rows.jsonl", rows)
    return Meaning(model, data, steps=2, global_batch=12)


def memory_for(meaning, rows, *layout):
    """Room for this many of the longest rows, and not for one more."""
    workload, base = workload_and_layout([*meaning.overrides(), f"data.seq_len={LONGEST}", *layout])
    planner = Planner(workload)
    peaks = [planner.predict(replace(base, rows=n)).peak_bytes for n in (rows, rows + 1)]
    return f"cluster.memory_gb={sum(peaks) / 2 / 2**30}"


def out_of_memory(folder, condition):
    """Memory that no plan can foresee: real passes fail where the condition holds."""
    body = f"""
        from torch._subclasses import FakeTensor

        @hookimpl
        def transform_model(model, run):
            def check(module, args, output):
                rows = output.shape[:2].numel() / {LONGEST}
                if not isinstance(output, FakeTensor) and {condition}:
                    raise torch.OutOfMemoryError("CUDA out of memory.")

            model.model.norm.register_forward_hook(check)
    """
    return local_plugin(folder, "crowded", body)


@pytest.mark.slow
def test_auto_takes_the_most_long_rows_that_fit_and_changes_no_bit(meaning, tmp_path):
    noisy = [*meaning.overrides(), "model.config.attention_dropout=0.2"]
    limit = memory_for(meaning, 5, noisy[-1])
    auto = isotrain.train([*noisy, AUTO, limit, f"run.dir={tmp_path / 'auto'}"])
    assert auto.summary["layout"]["micro_batch"] == 5
    assert plan_of([*noisy, AUTO, limit, f"data.seq_len={LONGEST}"])["layout"]["micro_batch"] == 5
    assert auto.summary["layout"]["micro_tokens"] == 5 * LONGEST
    tokens = f"train.micro_tokens={5 * LONGEST}"
    fixed = isotrain.train([*noisy, tokens, f"run.dir={tmp_path / 'fixed'}"])
    assert_identical(auto.dir, fixed.dir)


@pytest.mark.slow
def test_all_ranks_take_what_the_most_crowded_one_confirms(meaning, tmp_path):
    crowded = out_of_memory(tmp_path, "run.rank == 1 and rows > 2")
    layout = [AUTO, "cluster.devices=2", "parallel.zero=3", f"run.dir={tmp_path / 'run'}"]
    result = isotrain.train([*meaning.overrides(), *layout, *crowded])
    assert result.summary["layout"]["micro_batch"] == 2
    assert_follows(result.dir, plain_loop(meaning))


@pytest.mark.slow
def test_auto_works_in_a_split_model(meaning, tmp_path):
    layout = ["cluster.devices=4", "parallel.tensor=2", "parallel.pipeline=2", AUTO]
    crowded = out_of_memory(tmp_path, "run.grid.stage == 1 and rows > 2")
    result = isotrain.train([*meaning.overrides(), *layout, *crowded, f"run.dir={tmp_path / 'r'}"])
    assert result.summary["layout"]["micro_batch"] == 2
    assert_follows(result.dir, plain_loop(meaning))


def test_it_is_refused_before_launch_when_the_plan_fits_no_row(meaning, tmp_path):
    with pytest.raises(UserError, match=r"(?s)one row of 40 tokens needs .*raise parallel\.zero"):
        isotrain.train(
            [*meaning.overrides(), AUTO, "cluster.memory_gb=1e-5", f"run.dir={tmp_path}"]
        )
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.slow
def test_it_is_refused_when_no_real_row_fits(meaning, tmp_path):
    crowded = out_of_memory(tmp_path, "True")
    with pytest.raises(UserError, match=r"one row of 40 tokens does not fit .* on rank 0"):
        isotrain.train([*meaning.overrides(), AUTO, *crowded, f"run.dir={tmp_path / 'run'}"])


def test_a_trial_gives_up_as_soon_as_it_passes_the_limit(meaning):
    workload, layout = workload_and_layout([*meaning.overrides(), "cluster.memory_gb=0.001"], 12)
    with pytest.raises(MemoryError):
        Planner(workload, real_on=torch.device("cpu")).predict(layout)


def test_a_job_is_fitted_with_the_loss_that_it_will_use(meaning):
    workload, layout = workload_and_layout(meaning.overrides())
    assert Planner(workload).predict(layout).loss == "chunked"
    assert Planner(replace(workload, head=None)).predict(layout).loss == "model"


@pytest.mark.gpu
def test_auto_on_a_gpu(meaning, tmp_path):
    result = isotrain.train([*meaning.overrides(), AUTO, f"run.dir={tmp_path}"])
    assert result.summary["layout"]["device"] == "cuda"
    assert result.summary["layout"]["micro_batch"] == meaning.global_batch
