"""A stage's plan is cut from a trace of the whole model."""

import json

import pytest

from isotrain.cli.main import main
from isotrain.testing import _arguments
from support.families import family


def activations(capsys, aux_loss):
    model = family(
        "gpt_oss", "num_local_experts=4", "head_dim=8", f"output_router_logits={aux_loss}"
    )
    layout = "cluster.devices=2 parallel.pipeline=2 train.precision=bf16 data.seq_len=1024"
    assert main(["plan", "--json", "--top", "0", *_arguments(f"{model} {layout}".split())]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    return [stage["passes"]["activations"] for stage in stages]


@pytest.mark.slow
def test_a_stage_does_not_free_what_another_has_held(capsys):
    """The first stage keeps its routers' logits, and the last one's loss frees none of those."""
    first, last = activations(capsys, aux_loss="false")
    rows, tokens, experts, fp32 = 2, 1024, 4, 4
    assert activations(capsys, aux_loss="true") == [first + rows * tokens * experts * fp32, last]
