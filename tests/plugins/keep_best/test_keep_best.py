import math

import pytest
import torch
from safetensors.torch import load_file

from isotrain import RunStopped, UserError
from isotrain.testing import tiny_run
from isotrain.training.checkpoint.catalog import checkpoint_at, checkpoint_paths
from isotrain.training.checkpoint.reader import CheckpointReader
from support.faults import local_plugin, stop_after
from support.judged import scripted

ON = "plugins.keep_best.enabled=true"


@pytest.mark.slow
def test_the_best_step_outlives_pruning_and_a_resume_and_becomes_the_model(tmp_path):
    words = [
        *scripted(tmp_path, [0.1, 0.8, 0.3, 0.5, math.nan, 0.8]),
        *(ON, "plugins.keep_best.metric=score", "plugins.keep_best.goal=max"),
        *("checkpoint.every=1", "checkpoint.keep=1", f"run.dir={tmp_path / 'run'}"),
    ]
    with pytest.raises(RunStopped):
        tiny_run(*words, "cluster.devices=2", "parallel.zero=3", *stop_after(tmp_path, 3))
    run = tiny_run(*words, "cluster.devices=2", "parallel.pipeline=2")

    assert run.summary["model_step"] == 2
    assert run.summary["plugins"]["keep_best"]["value"] == 0.8
    assert [path.name for path in checkpoint_paths(run.dir)] == ["step-00000006", "step-00000002"]
    exported = load_file(run.dir / "model" / "model.safetensors")["lm_head.weight"]
    best, last = (CheckpointReader(checkpoint_at(run.dir, step)) for step in (2, 6))
    assert torch.equal(exported, best.whole("lm_head.weight"))
    assert not torch.equal(exported, last.whole("lm_head.weight"))


@pytest.mark.slow
def test_by_default_it_keeps_the_lowest_evaluation_loss():
    layout = ("cluster.devices=2", "parallel.tensor=2")
    summary = tiny_run(ON, "eval.every=1", "train.steps=4", "optimizer.lr=1", *layout).summary
    assert summary["plugins"]["keep_best"]["value"] == summary["best_eval_loss"]
    assert summary["best_eval_loss"] < max(summary["eval_loss"], summary["loss"])


def test_the_last_evaluation_of_a_run_that_a_plugin_ends_counts(tmp_path):
    body = """
        @hookimpl
        def after_step(run):
            if run.step == 3:
                run.request_stop()
    """
    run = tiny_run(ON, "eval.every=2", "train.steps=9", *local_plugin(tmp_path, "ender", body))
    assert run.summary["plugins"]["keep_best"]["step"] == run.summary["model_step"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Set data.eval and eval.every"),
        (["eval.every=1", "plugins.keep_best.metric=eval_loss/code"], "not measured"),
        (
            ["eval.every=1", "plugins.keep_best.metric=humour", "plugins.keep_best.goal=max"],
            "not among the metrics of step 1",
        ),
    ],
)
def test_nothing_to_choose_by_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        tiny_run(ON, *words)
