"""Run by test_triton.py in a process of its own: the interpreter is chosen as Triton loads."""

import torch

from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.backends.portable import Plain
from isotrain_plugins.int8.weights import Int8Weight

cpu = torch.device("cpu")
triton, plain = choose(cpu, "triton").backend, Plain(cpu)
torch.manual_seed(0)

# One shape for each tile size; the last has more row tiles than a group.
for rows, depth, outputs in [(1, 592, 48), (33, 144, 80), (1160, 80, 144)]:
    for transposed in (False, True):
        inputs = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
        weights = torch.randint(-128, 128, (outputs, depth), dtype=torch.int8)
        inputs[0], weights[0], weights[1] = -128, -128, 127
        sums = triton.sums(inputs, weights.T.contiguous() if transposed else weights, transposed)
        assert torch.equal(sums.long(), inputs.long() @ weights.long().T), (rows, transposed)

for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for rows, inputs, outputs, outliers in [(1, 7, 3, 0), (5, 1100, 37, 19)]:
        x, gradient = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        x[1:2], x[2:3, 0] = 0, 1e4
        weight = Int8Weight.of(torch.randn(outputs, inputs) / 8, list(range(outliers)), plain)
        for ours, theirs in zip(
            triton.quantise(x, weight.mask), plain.quantise(x, weight.mask), strict=True
        ):
            assert torch.equal(ours, theirs)
        scales = triton.scales(x, weight.mask)
        assert torch.equal(scales, plain.scales(x, weight.mask))
        given = (backend.quantise(x, weight.mask, 3 * scales)[0] for backend in (triton, plain))
        assert torch.equal(*given)
        bias = torch.randn(outputs)
        # The outliers' fp32 terms are added in another order, and the result is then rounded.
        rounding = {"rtol": 1e-6 + torch.finfo(dtype).eps, "atol": 1e-4}
        torch.testing.assert_close(
            weight.forward(x, bias, triton), weight.forward(x, bias, plain), **rounding
        )
        torch.testing.assert_close(
            weight.backward(gradient, triton), weight.backward(gradient, plain), **rounding
        )

_, scales = triton.quantise(torch.tensor([[1.0, torch.nan], [torch.inf, 1.0], [1.0, 2.0]]))
assert scales.isfinite().tolist() == [False, False, True]
print("passed")
