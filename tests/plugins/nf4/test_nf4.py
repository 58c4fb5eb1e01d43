"""A 4-bit base computes as bitsandbytes' own weights do, and LoRA trains over it."""

import pytest
import torch
from bitsandbytes import functional
from safetensors.torch import save_file
from torch import nn

import isotrain
from isotrain_plugins.nf4.layers import Nf4Linear
from support.adapting import LORA, tiny_meaning, train, weights_at_start
from support.reference import curve_of

NF4 = f"plugins.nf4.enabled=true {LORA}"


def rounded(weight):
    return functional.dequantize_4bit(
        *functional.quantize_4bit(weight.reshape(1, -1), blocksize=64, quant_type="nf4")
    ).view_as(weight)


@pytest.mark.parametrize("width", [32, 96, 128, 200])
def test_a_block_that_spans_two_rows_keeps_its_own_scale(width):
    generator = torch.Generator().manual_seed(width)
    weight = torch.randn(6, width, generator=generator) * torch.logspace(0, 2, 6)[:, None]
    layer = Nf4Linear(weight.shape, lambda: weight, None)
    x = torch.eye(width, requires_grad=True)
    output = layer(x)
    torch.testing.assert_close(output, rounded(weight).T)
    (gradient,) = torch.autograd.grad(output[0, 5], x)
    torch.testing.assert_close(gradient[0], rounded(weight)[5])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (72, 32), (17, 33), (6, 5)])
def test_a_layer_trains_after_it_evaluates(device, inputs, outputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs, device=device), torch.randn(outputs, device=device)
    layer = Nf4Linear(weight.shape, lambda: weight, nn.Parameter(bias))
    x = torch.randn(2, 3, inputs, device=device, requires_grad=True)
    with torch.no_grad():
        evaluated = layer.eval()(x)
    output = layer.train()(x)
    output.sum().backward()
    torch.testing.assert_close(output, evaluated)
    for actual, expected in ((output - bias, x @ weight.T), (x.grad[0, 0], weight.sum(0))):
        assert 0 < (actual - expected).norm() < 0.15 * expected.norm()
    torch.testing.assert_close(layer.bias.grad, torch.full_like(bias, 6))


@pytest.mark.slow
def test_lora_over_it_equals_lora_over_the_rounded_weights(tmp_path):
    meaning = tiny_meaning(tmp_path, intermediate_size=64, hidden_size=64, head_dim=16)
    layout = "cluster.devices=2 parallel.zero=3 plugins.recompute.enabled=true"
    settings = f"plugins.recompute.scope=layer data.eval={meaning.data} eval.every=1"
    result = train(meaning, tmp_path / "nf4", NF4, layout, settings, "plugins.nf4.skip=[o_proj]")
    report = result.summary["plugins"]["nf4"]
    assert report["converted"] == 12
    assert report["bytes"] / report["float_bytes"] == (0.5 + 4 / 64) / 4

    weights = weights_at_start(meaning)
    converted = [name for name in weights if "proj" in name and "o_proj" not in name]
    weights |= {name: rounded(weights[name]) for name in converted}
    save_file(weights, tmp_path / "rounded", {"format": "pt"})
    (tmp_path / "rounded").replace(meaning.model / "model.safetensors")
    actual, expected = curve_of(result.dir), curve_of(train(meaning, tmp_path / "float", LORA).dir)
    assert actual.losses == pytest.approx(expected.losses, abs=1e-4)
    assert actual.norms == pytest.approx(expected.norms, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("plugins.int8.enabled=true", "Turn one of them off"),
        ("plugins.nf4.skip=[nothing]", "'nothing' matches no linear layer"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(isotrain.UserError, match=message):
        train(tiny_meaning(tmp_path), tmp_path / "run", NF4, settings)
