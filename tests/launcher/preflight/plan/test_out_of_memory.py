"""Under `auto`, a run that runs out of memory goes on with less, and has the same curve."""

import json

import pytest

import isotrain
from isotrain import RunFailed
from support.faults import local_plugin
from support.planning import LLAMA_8B, config_only, plan_of
from support.reference import Meaning, assert_follows
from support.splits import reference
from support.tiny import make_rows, save_model, save_rows

LENGTH = 40
AUTO = "train.micro_batch=auto"
RECOMPUTE = ["plugins.recompute.enabled=true", "plugins.recompute.share=auto"]


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = save_rows(folder / "rows.jsonl", make_rows(32, shortest=LENGTH, longest=LENGTH))
    return Meaning(save_model(folder / "model"), data, steps=4, global_batch=8)


def crowded(folder, condition, failure="raise torch.OutOfMemoryError('CUDA out of memory.')"):
    """From step 3 on, the last rank's passes fail where the condition holds. No trial does."""
    body = f"""
        @hookimpl
        def before_training(run):
            def check(module, args, output):
                rows, plugins = output.shape[:2].numel() / {LENGTH}, run.config.plugins
                if run.step >= 2 and run.rank == run.world_size - 1 and {condition}:
                    {failure}

            run.model.model.norm.register_forward_hook(check)
    """
    return local_plugin(folder, "crowded", body)


def train(meaning, folder, *words):
    return isotrain.train([*meaning.overrides(), f"run.dir={folder / 'run'}", *words])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["cluster.devices=2 parallel.zero=3", "cluster.hosts=2 cluster.one_machine=true"]
)
def test_it_goes_on_with_fewer_rows_and_keeps_to_them(meaning, tmp_path, capfd, layout):
    words = [AUTO, "checkpoint.every=1", *layout.split()]
    run = train(meaning.but(steps=3), tmp_path, *words, *crowded(tmp_path, "rows > 2"))
    printed = capfd.readouterr().err
    assert printed.count("goes on with less") == 1 and "Restart" not in printed
    assert run.summary["layout"]["micro_batch"] == 2
    run = train(meaning, tmp_path, *words)
    assert run.summary["layout"]["micro_batch"] == 2 and "memory.json" in capfd.readouterr().err
    assert_follows(run.dir, reference(meaning))
    elsewhere = train(meaning.but(steps=5), tmp_path, AUTO)
    assert elsewhere.summary["layout"]["micro_batch"] == 8


@pytest.mark.slow
def test_after_one_row_it_recomputes_more(meaning, tmp_path):
    words = [AUTO, *RECOMPUTE, "cluster.devices=2"]
    run = train(meaning, tmp_path, *words, *crowded(tmp_path, "plugins.recompute.share < 0.5"))
    assert run.summary["layout"]["micro_batch"] == 1
    assert run.summary["plugins"]["recompute"]["recomputed_layers"] == [0]
    assert_follows(run.dir, reference(meaning))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "tries"), [("auto", 1), (4, 0)])
def test_it_fails_when_nothing_is_left_to_lower(meaning, tmp_path, capfd, size, tries):
    words = [f"train.micro_batch={size}", *crowded(tmp_path, "True")]
    with pytest.raises(RunFailed, match=r"(?s)ran out of memory.*To use less memory"):
        train(meaning.but(global_batch=2), tmp_path, *words)
    assert capfd.readouterr().err.count("goes on with less") == tries
    assert not (tmp_path / "run/memory.json").exists()


@pytest.mark.slow
def test_where_no_pass_can_be_tried_the_plan_decides(meaning, tmp_path, capfd):
    body = """
        from torch._subclasses import FakeTensor

        @hookimpl
        def transform_model(model, run):
            def check(module, args, output):
                if run.purpose == "plan" and not isinstance(output, FakeTensor):
                    raise ValueError("blank weights")

            model.model.norm.register_forward_hook(check)
    """
    run = train(meaning, tmp_path, AUTO, *local_plugin(tmp_path, "picky", body))
    assert "could be tried: ValueError: blank weights" in capfd.readouterr().err
    assert run.summary["layout"]["micro_batch"] == 8


@pytest.mark.soft_gpu
def test_a_gpu_that_fills_up_in_mid_run_is_survived_by_default(meaning, tmp_path, monkeypatch):
    body = """
        @hookimpl
        def wrap_step(run):
            if run.step >= 2 and "ballast" not in (state := run.state("neighbour")):
                left = torch.cuda.mem_get_info()[0] - 600_000
                state["ballast"] = torch.empty(left, dtype=torch.uint8, device=run.device)
    """
    monkeypatch.setenv("SOFT_CUDA_BYTES", str(2**30))
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")  # A new value starts a new fork server.
    words = ["train.precision=fp32", "plugins.liger.enabled=false", "checkpoint.every=2"]
    run = train(meaning, tmp_path, *words, *local_plugin(tmp_path, "neighbour", body))
    limit = json.loads((run.dir / "memory.json").read_text())["limit"]
    assert run.summary["layout"]["micro_batch"] == limit["rows"] < 8
    assert_follows(run.dir, reference(meaning))


@pytest.mark.slow
def test_auto_leaves_a_part_of_a_gpu_free_and_is_its_default(tmp_path):
    words = [*config_only(tmp_path, **LLAMA_8B), "data.seq_len=1024", "cluster.memory_gb=80"]
    words += ["plugins.lora.enabled=true", "train.global_batch=64"]
    plan = plan_of(words, "cuda")
    assert plan["layout"]["micro_batch"] > 2 and 0.75 < plan["peak_bytes"] / (80 * 2**30) < 0.85
    assert plan_of(words)["layout"]["micro_batch"] == 2
