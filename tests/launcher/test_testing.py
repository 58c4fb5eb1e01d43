"""`isotrain.testing`, as a plugin's author uses it."""

import pytest

from isotrain import UserError
from isotrain.testing import check_layouts, tiny_run
from support.faults import local_plugin


def test_a_tiny_run_trains_and_leaves_the_working_directory_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = tiny_run("train.epochs=1", "model.config.model_type=gpt2")
    assert result.summary["steps"] == 4 and result.summary["eval_loss"] > 0
    assert '"gpt2"' in (result.dir / "model" / "config.json").read_text()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_refused_layout_is_reported_and_a_fault_fails(tmp_path):
    body = """
        @hookimpl
        def check_config(config):
            return ["not with ZeRO-3"] * (config.parallel.zero == 3)

        @hookimpl
        def loss_denominator(tokens, run):
            return tokens / run.world_size
    """
    plugin = local_plugin(tmp_path, "per_rank", body, "MEANING")
    assert check_layouts(*plugin, layouts=["parallel.zero=3", "parallel.zero=1"]) == {
        "parallel.zero=3": "refused: Plugin per_rank: not with ZeRO-3",
        "parallel.zero=1": "matches",
    }
    with pytest.raises(UserError, match="not with ZeRO-3"):
        check_layouts(*plugin, layouts=["parallel.zero=3"])
    with pytest.raises(AssertionError, match="At fault: plugin per_rank"):
        check_layouts(*plugin)
