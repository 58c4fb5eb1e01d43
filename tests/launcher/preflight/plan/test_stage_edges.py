"""A stage's plan is cut from a trace of the whole model."""

import json

import pytest

from isotrain.cli.main import main
from isotrain.testing import _arguments
from support.families import family


@pytest.mark.slow
def test_a_stage_does_not_free_what_another_has_held(capsys):
    balanced = family("gpt_oss", "num_local_experts=4", "head_dim=8", "output_router_logits=true")
    layout = "cluster.devices=2 parallel.pipeline=2 train.precision=bf16 optimizer=muon"
    assert main(["plan", "--json", *_arguments(f"{balanced} {layout}".split())]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert min(stage["passes"][part] for stage in stages for part in ("activations", "logits")) >= 0
