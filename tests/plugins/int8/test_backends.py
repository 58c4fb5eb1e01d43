"""Every back end's integers are exact, and one that is not is never used."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import UserError
from isotrain_plugins.int8.backends import cpu, native
from isotrain_plugins.int8.backends.base import MOST_DEPTH, Product, Unavailable, padded
from isotrain_plugins.int8.backends.choice import BACKENDS, choose
from isotrain_plugins.int8.backends.portable import Dequantised, Plain

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
ON_CPU = [
    pytest.param("avx2", "cpu", marks=needs_avx2),
    pytest.param("vnni", "cpu", marks=needs_avx2),
    ("int_mm", "cpu"),
    ("plain", "cpu"),
]
ON_GPU = [
    pytest.param("triton", "cuda", marks=pytest.mark.real_gpu("Triton's compiled kernels")),
    pytest.param("bitsandbytes", "cuda", marks=pytest.mark.real_gpu("bitsandbytes' CUDA kernels")),
    pytest.param("plain", "cuda", marks=pytest.mark.gpu),
]
VALUES = {
    "any": range(-128, 128),
    "extremes": [-128, -127, 127],
    "lowest": [-128],
    "highest": [127],
    "near the limit of a safe pair": [-65, -64, 64, 65],
}


def integers(kind, *shape):
    values = torch.tensor(VALUES[kind], dtype=torch.int8)
    return values[torch.randint(len(values), shape)]


def assert_exact(backend, inputs, weights, transposed, device="cpu"):
    stored = weights.T.contiguous() if transposed else weights
    sums = backend.sums(inputs.to(device), stored.to(device), transposed)
    assert torch.equal(sums.cpu().long(), inputs.long() @ weights.long().T)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), [*ON_CPU, ("bitsandbytes", "cpu"), *ON_GPU])
@settings(max_examples=40)
@given(
    rows=st.integers(1, 21),
    depth=st.integers(1, 300),
    outputs=st.integers(1, 20),
    kinds=st.tuples(*[st.sampled_from(list(VALUES))] * 2),
    transposed=st.booleans(),
)
def test_sums_equal_int64(name, device, rows, depth, outputs, kinds, transposed):
    torch.manual_seed(depth)
    if (name, device) == ("bitsandbytes", "cpu"):
        depth = depth % 64 + 1  # it may multiply in fp32 here, which is exact up to 1,024
    inputs, weights = (
        integers(kinds[0], rows, 16 * depth),
        integers(kinds[1], 16 * outputs, 16 * depth),
    )
    assert_exact(BACKENDS[name](torch.device(device)), inputs, weights, transposed, device)


@needs_avx2
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "outputs", "kind"),
    [(1026, 32, 48, "any"), (2055, 16, 16, "any"), (5, MOST_DEPTH, 32, "lowest")],
    ids=["a short last chunk", "three chunks", "the deepest sum"],
)
def test_avx2_at_the_edges_of_its_blocks(
    monkeypatch, rows, depth, outputs, kind, transposed, threads
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    inputs, weights = integers(kind, rows, depth), integers(kind, outputs, depth)
    assert_exact(cpu.Avx2(CPU), inputs, weights, transposed)


def test_a_sum_too_deep_for_int32_goes_to_the_plain_back_end():
    backend = choose(CPU).for_shape((16, 150_000), CPU)
    assert backend.name == "plain"
    assert_exact(backend, integers("highest", 2, 150_000), integers("lowest", 16, 150_000), False)


@pytest.mark.parametrize(("name", "device"), [*ON_CPU[:3], *ON_GPU[:2]])
@settings(max_examples=40)
@given(
    rows=st.integers(1, 9),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 70),
    dtype=st.sampled_from(FLOATS),
    transposed=st.booleans(),
)
def test_fused_scaling_gives_the_plain_result(
    name, device, rows, inputs, outputs, dtype, transposed
):
    torch.manual_seed(inputs)
    device = torch.device(device)
    fast, plain = BACKENDS[name](device), Plain(device)
    x = torch.randn(rows, inputs).to(device, dtype)
    shape = (padded(inputs), padded(outputs))
    weights = integers("any", *(shape if transposed else shape[::-1])).to(device)
    factors, scales, bias = (torch.rand(n, device=device) for n in (inputs, shape[1], shape[1]))
    for ours, theirs in zip(fast.quantise(x, factors), plain.quantise(x, factors), strict=True):
        assert torch.equal(ours, theirs)

    product = Product(weights, outputs, transposed, factors, scales, bias)
    rounding = {"rtol": 0, "atol": 0} if device == CPU else {"rtol": 1e-2, "atol": 1e-3}
    torch.testing.assert_close(fast.multiply(x, product), plain.multiply(x, product), **rounding)

    columns = torch.randperm(inputs, device=device)[:5]
    product = product._replace(columns=columns, kept=torch.randn(len(columns), shape[1]).to(device))
    rounding = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 1e-4}
    torch.testing.assert_close(fast.multiply(x, product), plain.multiply(x, product), **rounding)


def saturating(inputs, weights):
    """What oneDNN computes without VNNI: pairs of u8 x s8 products, clamped to int16."""
    products = (inputs.int() + 128)[:, :, None] * weights.int()
    pairs = (products[:, 0::2] + products[:, 1::2]).clamp(-(2**15), 2**15 - 1)
    return (pairs.sum(1) - 128 * weights.int().sum(0)).int()


@needs_avx2
def test_vnni_is_taken_only_when_its_sums_are_exact(monkeypatch):
    monkeypatch.setattr(cpu, "has_vnni", lambda: True)
    assert choose(CPU).backend.name == "vnni"
    monkeypatch.setattr(torch, "_int_mm", saturating)
    choice = choose(CPU)
    assert choice.backend.name == "avx2"
    assert "not exact" in choice.passed_over["vnni"]
    with pytest.raises(UserError, match=r"backend=vnni cannot be used: .*not exact.*backend=auto"):
        choose(CPU, "vnni")


def test_a_kernel_that_raises_is_refused_with_its_cause(monkeypatch):
    def fail(*_):
        raise RuntimeError("cublasLt ran into an error!\n\tshapeA=...")

    monkeypatch.setattr(BACKENDS["bitsandbytes"], "sums", fail)
    with pytest.raises(UserError, match=r"RuntimeError: cublasLt ran into an error!.*backend=auto"):
        choose(CPU, "bitsandbytes")


def test_without_tensor_cores_the_plain_back_end_runs():
    choice = choose(CPU, tensor_cores=False)
    assert (choice.backend.name, choice.passed_over) == ("plain", {})


def test_dequantising_is_the_last_resort(monkeypatch):
    x, product = torch.randn(3, 20), Product(integers("any", 16, 32), 9)
    monkeypatch.setattr(Plain, "sums", lambda self, inputs, *_: inputs)
    choice = choose(CPU, tensor_cores=False)
    assert isinstance(choice.backend, Dequantised)
    assert list(choice.passed_over) == ["plain"]
    expected = x @ product.weights[:9, :20].float().T
    torch.testing.assert_close(choice.backend.multiply(x, product), expected, rtol=1e-4, atol=1e-3)


@needs_avx2
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-c++", "no C++ compiler was found"), ("false", "could not build")],
)
@pytest.mark.parametrize(("vnni", "taken"), [(False, "plain"), (True, "int_mm")])
def test_without_a_compiler_a_slower_path_says_so(
    monkeypatch, tmp_path, compiler, cause, vnni, taken
):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpu, "has_vnni", lambda: vnni)
    choice = choose(CPU)
    assert choice.backend.name == taken
    assert cause in choice.passed_over["vnni" if vnni else "avx2"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_processor_without_avx2_never_loads_the_kernels(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True})
    with pytest.raises(Unavailable, match="no AVX2"):
        native.library()
    assert choose(CPU).backend.name == "plain"


def test_a_gpu_without_int8_tensor_cores_is_told_apart(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    for name, needed in (("bitsandbytes", "7.5"), ("triton", "8.0")):
        with pytest.raises(Unavailable, match=f"needs compute capability {needed}"):
            BACKENDS[name](torch.device("cuda"))


@pytest.mark.real_gpu("its TensorCores")
def test_auto_takes_tensor_cores_on_a_gpu():
    assert choose(torch.device("cuda")).backend.name in ("triton", "bitsandbytes")
