"""Holds the core's Triton kernels to plain arithmetic. Run it with TRITON_INTERPRET=1."""

import random

import torch

from isotrain.model.dropout.masks import Masks, Share, kept
from isotrain.model.dropout.triton_kernel import FusedDropout
from isotrain.model.grouped_kernels import GroupedProduct

rng = random.Random(0)
torch.manual_seed(0)


def with_gradients(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    given = torch.arange(output.numel()).sin().view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, given)


def compare_products(loads, outputs, inputs, turned):
    ends = torch.tensor(loads).cumsum(0).int()
    rows, weight = torch.randn(sum(loads), inputs), torch.randn(len(loads), outputs, inputs)
    weight = weight.mT.contiguous().mT if turned else weight
    experts = torch.arange(len(loads)).repeat_interleave(torch.tensor(loads))
    torch.testing.assert_close(
        with_gradients(lambda x, w: GroupedProduct.apply(x, ends, w), rows, weight),
        with_gradients(lambda x, w: torch.einsum("ri,roi->ro", x, w[experts]), rows, weight),
        atol=1e-4,
        rtol=1e-4,
    )


def compare_dropout(width, rate, dtype):
    values = torch.randn(2, width, 3).to(dtype).mT
    masks = Masks([5 << 40, 7 << 40], [[3], [3]], 3, torch.device("cpu"))
    words = masks.of_features(values.shape, 9 << 50, Share(first_feature=3))
    found = with_gradients(lambda x: FusedDropout.apply(x, words, rate), values)
    expected = with_gradients(lambda x: x * kept(words, rate) * (1 / (1 - rate)), values)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


for trial in range(16):
    loads = [rng.choice([0, 0, 1, 63, 64, 65, 130]) for _ in range(rng.choice([1, 3, 4, 5]))]
    compare_products(loads, rng.choice([2, 16, 70]), rng.choice([1, 8, 65]), turned=trial % 2)
for width, rate in ((1, 0.5), (1024, 0.001), (1500, 0.9)):
    for dtype in (torch.float32, torch.float16):
        compare_dropout(width, rate, dtype)
print("passed")
