import math

import pytest

from isotrain import RunStopped, UserError
from isotrain.testing import tiny_run
from support.faults import stop_after
from support.judged import scripted

ON = "plugins.early_stop.enabled=true"


@pytest.mark.slow
def test_patience_counts_across_a_resume_and_the_stopped_run_is_finished(tmp_path):
    # Step 3 resets the count. Step 4 gains too little, so steps 4, 5 and 6 use the patience up.
    words = [
        *scripted(tmp_path, [5.0, 6.0, 4.0, 3.95, math.nan, 4.5, 1.0, 1.0]),
        *(ON, "plugins.early_stop.metric=score", "plugins.early_stop.min_delta=0.1"),
        "plugins.early_stop.goal=min",
        *("cluster.devices=2", f"run.dir={tmp_path / 'run'}"),
    ]
    with pytest.raises(RunStopped):
        tiny_run(*words, "parallel.zero=3", *stop_after(tmp_path, 4))
    run = tiny_run(*words, "parallel.pipeline=2")
    report = run.summary["plugins"]["early_stop"]
    assert (run.summary["steps"], report["best_step"], report["stopped_early"]) == (6, 3, True)
    assert (run.dir / "model" / "config.json").is_file()
    assert tiny_run(*words).summary == run.summary


@pytest.mark.slow
def test_a_run_that_improves_goes_to_its_end():
    summary = tiny_run(
        ON,
        "plugins.early_stop.patience=1",
        "eval.every=1",
        "cluster.devices=2",
        "parallel.tensor=2",
    ).summary
    assert summary["steps"] == summary["plugins"]["early_stop"]["best_step"] == 3
    assert summary["plugins"]["early_stop"]["stopped_early"] is False


def test_it_needs_evaluations():
    with pytest.raises(UserError, match=r"Set data\.eval and eval\.every"):
        tiny_run(ON)
