"""`optimizer=muon`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from isotrain import RunStopped
from isotrain.runtime.owners import _Piece, _rounds
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from isotrain_plugins.muon.matrices import hidden_matrices, orthogonal_step
from support.faults import stop_after

MUON = ["optimizer=muon", "optimizer.weight_decay=0.1"]
_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
MIXTURE = (
    "model.config.model_type=mixtral model.config.intermediate_size=32 "
    "model.config.num_key_value_heads=2"
)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (1, 7)])
def test_a_matrix_moves_as_torchs_muon_would_in_fp32(shape, monkeypatch):
    from isotrain_plugins.muon.step import DIRECTION, MomentumAndAdamW

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    first, *gradients = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    weight, reference = (torch.nn.Parameter(first.clone()) for _ in range(2))
    group = {"params": [weight], "weight_decay": 0.1, "orthogonal": True}
    muon = MomentumAndAdamW([group], 0.1, (0.9, 0.99), 1e-8, 0.95)
    torchs = torch.optim.Muon([reference], 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.grad, reference.grad = gradient.clone(), gradient.clone()
        muon.step(), torchs.step()
        weight.data += orthogonal_step(muon.state[weight][DIRECTION], 0.1)
    assert (reference - first).abs().max() > 0.01
    torch.testing.assert_close(weight, reference, atol=1e-5, rtol=0)


def test_each_expert_is_taken_alone_and_an_idle_one_stays():
    stacked = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0))
    stacked[1] *= 1000
    stacked[2] = 0
    steps = orthogonal_step(stacked, 1.0)
    expected = torch.stack([orthogonal_step(expert, 1.0) for expert in stacked])
    torch.testing.assert_close(steps, expected)
    assert not steps[2].any()


def test_it_takes_the_layers_linear_maps_and_nothing_else():
    config = AutoConfig.for_model("gpt_oss", num_hidden_layers=1)
    with torch.device("meta"):
        names = hidden_matrices(AutoModelForCausalLM.from_config(config)).values()
    assert {name.removeprefix("model.layers.0.") for name in names} == {
        *(f"self_attn.{kind}_proj.weight" for kind in "qkvo"),
        *("mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    }


def test_ranks_share_the_matrices_and_only_holders_own_one():
    shapes = {f"m{n}": (4, 4) for n in range(8)}
    halves = _Piece(None, 0, 8), _Piece(None, 8, 16)
    stages = list(shapes)[:4], list(shapes)[4:]
    rounds = _rounds([dict.fromkeys(names, half) for names in stages for half in halves], shapes)
    assert [sorted(task.owner for task in tasks) for tasks in rounds] == [[0, 1, 2, 3]] * 2
    assert all(task.name in stages[task.owner // 2] for tasks in rounds for task in tasks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        ("", [*LAYOUTS, f"{TENSOR} cluster.devices=4 parallel.zero=1"]),
        (MIXTURE, [f"{ZERO_2} cluster.devices=3 parallel.offload=optimizer"]),
        ("plugins.lora.enabled=true", [ZERO_3, TENSOR]),
    ],
    ids=["llama", "mixture", "lora"],
)
def test_every_layout_follows_the_plain_loop(job, layouts):
    assert set(check_layouts(*MUON, *job.split(), layouts=layouts).values()) == {"matches"}


@pytest.mark.slow
def test_it_resumes_on_other_layouts_and_is_not_adamw(tmp_path):
    def weights(*words):
        return load_file(tiny_run(*words).dir / "model/model.safetensors")

    job, folder = [*MUON, "train.steps=4"], f"run.dir={tmp_path / 'run'}"
    with pytest.raises(RunStopped):
        tiny_run(*job, folder, *ZERO_3.split(), *stop_after(tmp_path, 2))
    resumed, whole = weights(*job, folder, *PIPELINE.split()), weights(*job)
    adamw = weights(*job[1:])
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (whole[name] - adamw[name]).abs().max() > 1e-3
