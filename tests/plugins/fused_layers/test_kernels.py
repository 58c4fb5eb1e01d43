"""Each kernel against the same formula in float64, at every vector width and any size."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from isotrain_plugins.fused_layers.kernels import Kernels, Positions, library

THREADS = st.sampled_from([1, 2, 3, 4])


@pytest.fixture(scope="module", params=[4, 8, 16], ids="{} lanes".format)
def wide(request):
    """The compiler emulates a width that the processor lacks."""
    threads = torch.get_num_threads()
    yield Kernels(library(f"-DLANES={request.param}", "-O1"))
    torch.set_num_threads(threads)


def floats(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def exact(function, inputs, gradient):
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs, gradient.double())]


def assert_close(actual, expected):
    # A gradient may be a difference of terms as large as the others, and round as they do.
    tolerance = 3e-6 * max(tensor.abs().max().item() for tensor in expected)
    for result, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=tolerance)


@pytest.mark.slow
@given(*[st.integers(1, 70)] * 3, st.booleans(), st.booleans(), st.booleans(), THREADS)
@example(101, 777, 300, False, True, True, 2)
@example(203, 401, 290, True, False, False, 4)
def test_matmul(wide, rows, depth, columns, turn_left, turn_right, add, threads):
    left, right, addend = floats((rows, depth), (depth, columns), (rows, columns))
    left = left.T.contiguous().T if turn_left else left
    right = right.T.contiguous().T if turn_right else right
    torch.set_num_threads(threads)
    guarded = torch.full((rows + 2, columns), torch.nan)
    result = wide.multiply(left, right, addend if add else None, guarded[1:-1])
    product = left.double() @ right.double()
    assert_close([result], [product + addend if add else product])
    assert guarded[0].isnan().all() and guarded[-1].isnan().all()
    torch.set_num_threads(1)
    in_place = addend if add else None
    assert torch.equal(wide.multiply(left, right, in_place, in_place), result)


def test_matmul_leaves_what_it_cannot_do_to_torch(kernels):
    left, right = floats((6, 8), (4, 5))
    torch.testing.assert_close(kernels.multiply(left[:, ::2], right), left[:, ::2] @ right)
    assert not kernels.multiply(left[:, :0], right[:0]).any()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        kernels.multiply(left, right)


@given(st.integers(1, 9), st.integers(2, 70), THREADS)
def test_norm(wide, rows, width, threads):
    torch.set_num_threads(threads)
    x, gradient, residual, weight = floats(*[(rows, width)] * 3, (width,))
    expected = exact(lambda x, w: F.rms_norm(x, (width,), w, 1e-2), (x, weight), gradient)
    grad_weight = wide.norm_backward(gradient, x, weight, 1e-2, residual, trained=True)
    assert_close([wide.norm(x, weight, 1e-2), gradient - residual, grad_weight], expected)


@given(st.integers(1, 200), st.sampled_from([0.01, 1, 10, 200]), THREADS)
def test_swiglu(wide, size, spread, threads):
    torch.set_num_threads(threads)
    gate, up, gradient = floats(*[(size,)] * 3)
    gate *= spread
    expected = exact(lambda gate, up: F.silu(gate) * up, (gate, up), gradient)
    output = wide.swiglu(gate, up)
    wide.swiglu_backward(gradient, gate, up)
    assert_close([output, gate, up], expected)
    assert torch.equal(gradient, output)


def test_silu_is_within_a_few_roundings_everywhere(kernels):
    gate = torch.linspace(-80, 80, 100_001)
    actual = kernels.swiglu(gate, torch.ones_like(gate)).double()
    torch.testing.assert_close(actual, F.silu(gate.double()), rtol=4e-7, atol=0)


def mask_of(lengths, window):
    examples = [torch.ones(n, n, dtype=torch.bool).tril().triu(1 - window) for n in lengths]
    return torch.block_diag(*examples)[None, None]


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.sampled_from([1, 5, 40, 1000]),
    st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.sampled_from([2, 8, 20, 64]),
    THREADS,
)
@example([600, 3], 1000, (2, 1), 32, 2)  # several tiles of keys
@example([700], 270, (1, 1), 8, 1)  # and a window that leaves some rows nothing of a tile
def test_attention(wide, lengths, window, heads, width, threads):
    torch.set_num_threads(threads)
    tokens, mask = sum(lengths), mask_of(lengths, window)
    shapes = [(tokens, count, width) for count in (heads[0], heads[1], heads[1], heads[0])]
    *inputs, gradient, angles = floats(*shapes, (tokens, width))
    cos, sin = angles.cos(), angles.sin()

    def attend(queries, keys, values):
        def rotated(x):
            low, high = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

        parts = [x.transpose(0, 1) for x in (rotated(queries), rotated(keys), values)]
        result = F.scaled_dot_product_attention(*parts, mask[0], scale=0.2, enable_gqa=True)
        return result.transpose(0, 1)

    attention = wide.attend(*inputs, Positions(cos, sin, wide.earliest(mask)), 0.2)
    actual = [attention.outputs, *wide.attend_backward(gradient, attention, 0.2)]
    assert_close(actual, exact(attend, inputs, gradient))


@given(st.integers(1, 5).flatmap(lambda n: st.lists(st.booleans(), min_size=n * n, max_size=n * n)))
@example([True, False, False, False, True, False, True, True, True])
@example([True, False, False, True, True, False, True, False, True])
@example([True, False, False, True, True, False, False, True, True])
def test_a_mask_is_read_exactly_or_not_at_all(kernels, cells):
    length = int(len(cells) ** 0.5)
    mask, positions = torch.tensor(cells).view(length, length), torch.arange(length)
    first = mask.int().argmax(1)
    runs = (positions >= first[:, None]) & (positions <= positions[:, None])
    regular = torch.equal(mask, runs) and mask.diag().all() and (first.diff() >= 0).all()
    earliest = kernels.earliest(mask.expand(2, 1, length, length))
    assert (earliest is not None) == bool(regular)
    assert earliest is None or earliest.tolist() == [*first.tolist(), *(first + length).tolist()]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(kernels, bad):
    ones, spoilt = torch.ones(3, 1, 8), torch.ones(3, 1, 8)
    spoilt[1, 0, 2] = bad
    positions = Positions(ones[:, 0], ones[:, 0], torch.zeros(3, dtype=torch.int32))
    results = [
        kernels.norm(spoilt, torch.ones(8), 1e-6),
        kernels.swiglu(spoilt, ones),
        kernels.attend(spoilt, ones, ones, positions, 1.0).outputs,
    ]
    assert not any(result.isfinite().all() for result in results)
