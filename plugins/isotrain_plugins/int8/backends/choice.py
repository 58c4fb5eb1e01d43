"""Picks a back end, and runs a self-test on it before it is used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from isotrain import UserError
from isotrain_plugins.int8.backends import cpu, gpu
from isotrain_plugins.int8.backends.base import Backend, Faulty, Product, Unavailable, padded
from isotrain_plugins.int8.backends.portable import Dequantised, Plain

BACKENDS: dict[str, type[Backend]] = {
    kind.name: kind for kind in (cpu.Vnni, cpu.Avx2, cpu.IntMm, gpu.Triton, gpu.Bitsandbytes, Plain)
}


@dataclass(frozen=True)
class Choice:
    backend: Backend
    passed_over: dict[str, str]  # faster back ends, and why each was not taken
    faulty: frozenset[str] = frozenset()  # the names in `passed_over` that failed the self-test

    def for_shape(self, shape: Sequence[int], device: torch.device) -> Backend:
        """The back end for one layer. Both dimensions count, since backward sums over outputs."""
        too_deep = padded(max(shape)) > self.backend.most_depth
        return Plain(device) if too_deep else self.backend


def choose(device: torch.device, name: str = "auto", tensor_cores: bool = True) -> Choice:
    """The named back end, or the fastest that passes the self-test."""
    if name != "auto":
        try:
            return Choice(_self_tested(BACKENDS[name], device), {})
        except Unavailable as cause:
            raise UserError(
                f"plugins.int8.backend={name} cannot be used: {cause}. "
                "With plugins.int8.backend=auto, one that works here is picked."
            ) from cause
    passed_over: dict[str, str] = {}
    faulty: frozenset[str] = frozenset()
    kinds = _fast_backends(device) if tensor_cores else []
    kinds.append(Plain)
    for kind in kinds:
        try:
            return Choice(_self_tested(kind, device), passed_over, faulty)
        except Unavailable as cause:
            passed_over[kind.name] = str(cause)
            if isinstance(cause, Faulty):
                faulty |= {kind.name}
    return Choice(Dequantised(device), passed_over, faulty)


def _fast_backends(device: torch.device) -> list[type[Backend]]:
    if device.type == "cuda":
        return [gpu.Triton, gpu.Bitsandbytes]
    return [cpu.Vnni, cpu.IntMm, cpu.Avx2] if cpu.has_vnni() else [cpu.Avx2]


def _self_tested(kind: type[Backend], device: torch.device) -> Backend:
    try:
        backend = kind(device)
        _test_sums(backend, device)
        _test_scaling(backend, device)
    except Unavailable:
        raise
    except Exception as error:  # cuBLASLt, Triton and the drivers each raise their own kinds
        cause = " ".join(str(error).split())[:300]
        raise Faulty(f"its self-test raised {type(error).__name__}: {cause}") from error
    return backend


def _test_sums(backend: Backend, device: torch.device) -> None:
    """Large values of one sign saturate int16, and over this depth outgrow fp32's integers."""
    generator = torch.Generator().manual_seed(0)

    def operand(rows: int) -> torch.Tensor:
        values = torch.randint(-127, 128, (rows, 4112), generator=generator, device="cpu")
        values[0::3] = 127 - values[0::3] % 8
        values[1::3] = values[1::3] % 8 - 127
        return values

    inputs, weights = operand(35), operand(32)
    expected = inputs @ weights.T
    inputs, weights = inputs.to(device, torch.int8), weights.to(device, torch.int8)
    for rows in (1, len(inputs)):  # libraries switch kernels by shape
        for transposed, right in ((False, weights), (True, weights.T.contiguous())):
            sums = backend.sums(inputs[:rows], right, transposed)
            if not torch.equal(sums.cpu().long(), expected[:rows]):
                raise Faulty("its integer sums are not exact on this device")


def _test_scaling(backend: Backend, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)

    def floats(*shape: int) -> torch.Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * 2 - 1).to(device)

    x, weights = floats(5, 45), (floats(32, 48) * 127).to(torch.int8)
    columns = torch.tensor([1, 44], device=device)
    product = Product(
        weights, 27, False, floats(45), floats(32), floats(32), columns, floats(2, 32)
    )
    for case in (product, product._replace(row_scales=2 * backend.scales(x))):
        expected = Plain(device).multiply(x, case)
        if not torch.allclose(backend.multiply(x, case), expected, rtol=1e-3, atol=1e-2):
            raise Faulty("its scaled results differ from the plain back end's on this device")
