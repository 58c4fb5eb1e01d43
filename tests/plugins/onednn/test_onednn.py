"""oneDNN's products give what torch's give, in training and in use."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from isotrain_plugins.onednn.products import multiply, use_in
from support.adapting import command

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

WIDE = ("model.config.hidden_size=256", "model.config.intermediate_size=264")


@pytest.mark.parametrize("shape", [(1, 1, 256), (3, 256), (2, 50, 256), (0, 256)])
def test_layers_keep_their_outputs_and_gradients(shape):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 300), Conv1D(256, 300), nn.Linear(256, 256, bias=False))
    fast, x = copy.deepcopy(plain), torch.randn(shape, requires_grad=True)
    use_in(fast)
    assert all("forward" in vars(layer) for layer in fast)
    found, expected = (
        torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
        for model in (fast, plain)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), plain(x))


@pytest.mark.parametrize("transposed", [True, False])
def test_the_losss_product_covers_every_tile(transposed):
    torch.manual_seed(0)
    left, right = torch.randn(5, 32), torch.randn(9000, 32).T
    right, out = right if transposed else right.contiguous(), torch.empty(5, 9000)
    torch.testing.assert_close(multiply(left, right, None, out), left @ right)
    torch.testing.assert_close(multiply(left, right, out, out), 2 * left @ right)


@pytest.mark.slow
def test_split_layers_follow_the_plain_loop():
    words = (*WIDE, "plugins.onednn.enabled=true", "plugins.fused_layers.enabled=false")
    assert set(check_layouts(*words, layouts=LAYOUTS[2:4]).values()) == {"matches"}


@pytest.mark.slow
def test_a_stored_run_gives_the_same_loss_without_it(capsys):
    run = tiny_run(*WIDE, "plugins.onednn.enabled=true")
    (without,) = command(capsys, "eval", run.dir, "plugins.onednn.enabled=false")
    assert without["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-5)
    assert run.summary["layout"]["loss"] == "chunked"
