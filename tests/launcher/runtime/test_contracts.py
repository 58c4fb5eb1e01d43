"""A plugin that breaks a hook's contract is named, and trains nothing."""

import pytest

from isotrain.support.errors import IsotrainError
from isotrain.testing import tiny_run
from support.faults import local_plugin

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("hook", "body", "fault"),
    [
        (
            "transform_batch(batch)",
            "batch.labels[:] = batch.inputs['input_ids']",
            "labelled tokens",
        ),
        ("transform_batch(batch)", "return batch.inputs", "must return a MicroBatch"),
        ("transform_model(model)", "return model, 1", "must return a torch.nn.Module"),
        ("loss_denominator()", "return float('nan')", "a finite number"),
        ("compute_loss()", "return torch.ones(3)", r"the shape \[3\]"),
        ("split_batch()", "return [0, 0]", "cover each row once"),
        ("split_batch()", "return [-1]", "between 0 and 6"),
    ],
)
def test_the_plugin_and_the_hook_are_named(tmp_path, hook, body, fault):
    plugin = local_plugin(
        tmp_path, "odd", f"@hookimpl(tryfirst=True)\ndef {hook}:\n    {body}", "MEANING"
    )
    name = hook.partition("(")[0]
    with pytest.raises(IsotrainError, match=f"Plugin odd breaks the contract of {name}: .*{fault}"):
        tiny_run(*plugin, f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run/checkpoints").exists()
