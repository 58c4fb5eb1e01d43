"""The layers follow their float originals, at any shape and with any values."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.layers import FrozenLinear, TrainedLinear
from isotrain_plugins.int8.measure import outlier_columns, outlier_count, relative_error
from isotrain_plugins.int8.weights import Int8Weight, held_bytes

BOUND = 0.02  # on the relative error of outputs and input gradients; docs/int8.md states it


@pytest.fixture(
    scope="module",
    params=[("cpu", True), ("cpu", False), pytest.param(("cuda", True), marks=pytest.mark.gpu)],
    ids=["fast", "plain", "cuda"],
)
def backend(request):
    device, tensor_cores = request.param
    chosen = choose(torch.device(device), tensor_cores=tensor_cores).backend
    with torch.device(device):
        yield chosen


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted(layer, mode, backend, columns=()):
    layer = copy.deepcopy(layer)
    conv1d = isinstance(layer, Conv1D)
    if mode == "train":
        return TrainedLinear(layer.weight, layer.bias, backend, conv1d)
    weight = layer.weight.T if conv1d else layer.weight
    return FrozenLinear(weight.shape, lambda: weight, list(columns), layer.bias, backend)


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def passes(layer, x, gradient):
    x = x.detach().requires_grad_()
    output = layer(x)
    output.backward(gradient)
    return output, x.grad


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["frozen", "train"])
@settings(max_examples=30)
@given(
    inputs=st.integers(16, 100),
    outputs=st.integers(16, 100),
    rows=st.sampled_from([(), (1,), (10,), (3, 5)]),
    conv1d=st.booleans(),
    outliers=st.integers(0, 3),
)
def test_outputs_and_gradients_follow_float(backend, mode, inputs, outputs, rows, conv1d, outliers):
    torch.manual_seed(inputs)
    layer = Conv1D(outputs, inputs) if conv1d else nn.Linear(inputs, outputs)
    ours = converted(layer, mode, backend, range(0, 5 * outliers, 5))
    x, gradient = torch.randn(*rows, inputs), torch.randn(*rows, outputs)
    for actual, expected in zip(passes(ours, x, gradient), passes(layer, x, gradient), strict=True):
        assert actual.shape == expected.shape
        assert 0 < error(actual, expected) < BOUND
    torch.testing.assert_close(ours.bias.grad, layer.bias.grad)
    if mode == "train":
        torch.testing.assert_close(ours.weight.grad, layer.weight.grad)


@pytest.mark.parametrize("mode", ["frozen", "train"])
@pytest.mark.parametrize("sizes", [(16, 32, 8), (17, 33, 7), (1, 2, 1)])
@pytest.mark.parametrize("rows", [(1,), (10,), (1, 1), (2, 5)])
def test_small_nets_take_strided_inputs_and_gradients(backend, mode, sizes, rows):
    net = nn.Sequential(nn.Linear(*sizes[:2]), nn.Linear(*sizes[1:], bias=False))
    ours = nn.Sequential(*(converted(layer, mode, backend) for layer in net))
    x = torch.randn(*rows, 2 * sizes[0])[..., ::2]
    gradient = torch.ones(()).expand(*rows, sizes[2])  # as the gradient of a sum is
    for actual, expected in zip(passes(ours, x, gradient), passes(net, x, gradient), strict=True):
        assert error(actual, expected) < 2 * BOUND


@pytest.mark.parametrize("mode", ["frozen", "train"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_large_sums_zero_rows_and_huge_outliers_stay_finite(backend, mode, dtype):
    layer = nn.Linear(4096, 20)
    nn.init.constant_(layer.weight, 0.5)
    layer.weight.data[3] = 0
    x = torch.full((3, 4096), 5.0)
    x[1], x[2, 7] = 0, 1e4
    ours = converted(layer.to(dtype), mode, backend, [7])
    gradient = torch.ones(3, 20)
    gradient[1] = 0
    output, grad_input = passes(ours, x.to(dtype), gradient.to(dtype))
    expected, expected_for_input = passes(layer.float(), x, gradient)
    assert output.dtype == grad_input.dtype == dtype
    assert output.isfinite().all()
    assert torch.equal(output[1], ours.bias)
    # Only the frozen layer keeps the outlier apart; in mode=train it rounds its row's 5s to zero.
    rows = slice(None if mode == "frozen" else 2)
    assert error(output[rows], expected[rows]) < 0.005
    assert error(grad_input, expected_for_input) < 0.005


@pytest.mark.parametrize("size", [1e-25, 7e4, 1e30])
def test_any_magnitude_is_scaled(backend, size):
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64) * size
    assert error(converted(layer, "frozen", backend)(x), layer(x)) < BOUND


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_overflow_is_not_hidden_from_the_loss_scaler(backend, dtype, poison):
    ours = converted(nn.Linear(40, 40).to(dtype), "frozen", backend, [2])
    values = torch.randn(5, 40).to(dtype)
    values[3, 9] = poison
    for result in passes(ours, values, values):
        assert result.isfinite().all(dim=1).tolist() == [True, True, True, False, True]


def test_an_empty_batch_passes(backend):
    ours = converted(nn.Linear(20, 7), "train", backend)
    output, grad_input = passes(ours, torch.zeros(0, 20), torch.zeros(0, 7))
    assert (output.shape, grad_input.shape) == ((0, 7), (0, 20))
    assert not ours.weight.grad.any()


def test_a_rows_result_does_not_depend_on_its_batch(backend):
    ours = converted(nn.Linear(200, 50), "frozen", backend, [3, 77])
    x = torch.randn(9, 200)
    x[5, 11] = 1e4
    exact = {"rtol": 0, "atol": 0} if backend.name in ("avx2", "vnni") else {}
    torch.testing.assert_close(torch.cat([ours(row[None]) for row in x]), ours(x), **exact)


def test_outlier_columns_are_found_and_cut_the_error(backend):
    weight, x = torch.randn(64, 256), torch.randn(50, 256)
    x[:, [9, 200]] *= 100
    weight[:, [9, 200]] /= 100
    assert outlier_columns(x, 2) == [9, 200]
    assert relative_error(x, weight, [9, 200], backend) < BOUND
    assert relative_error(x, weight, [], backend) > 10 * BOUND


@pytest.mark.parametrize("shape", [(192, 576), (576, 1536), (128, 128), (1000, 1023), (17, 2048)])
def test_bytes_are_as_planned_and_under_30_percent(backend, shape):
    outliers = outlier_count("auto", shape[1])
    held = Int8Weight.of(torch.randn(shape), list(range(outliers)), backend).nbytes
    assert held == held_bytes(*shape, outliers)
    assert held <= 0.3 * 4 * shape[0] * shape[1] or shape[0] == 17  # padded to 32


def test_casting_the_model_leaves_the_scales_alone(backend):
    ours = converted(nn.Linear(40, 9, bias=False), "frozen", backend, [1])
    x = torch.randn(3, 40)
    before = ours(x)
    assert torch.equal(ours.bfloat16()(x), before)
    assert ours.to("meta").weight.is_meta


def test_a_wrong_width_is_an_error_and_not_a_wild_read(backend):
    with pytest.raises(RuntimeError, match="last dimension of 40"):
        converted(nn.Linear(40, 9), "frozen", backend)(torch.randn(2, 48))


def test_a_frozen_layer_keeps_no_input_for_its_backward_pass(backend):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        converted(nn.Linear(40, 9), "frozen", backend, [1])(torch.randn(3, 40, requires_grad=True))
    assert saved == []
