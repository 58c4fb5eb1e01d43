"""Runs code on fake CUDA tensors, and prices each operator at an H100's ceilings.

An operator takes the longer of its arithmetic and its bytes. The host spends a fixed time on each
launch, and runs ahead of the device until it needs a result. No cache is modelled.
"""

import contextlib
import math
from collections import Counter

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import import_utils

# Measured on one H100: a large bf16 product, and a copy with its reads and writes.
PRODUCT_FLOPS, BYTES_PER_SECOND = 798e12, 3.0e12
# PyTorch's issue 142132 gives these for an H100.
FLASH_FLOPS, CUDNN_FLOPS = 329e12, 631e12
LAUNCH_SECONDS = 10e-6

aten, GPU = torch.ops.aten, torch.device("cuda", 0)
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"lift_fresh", "set_", "resize_", "record_stream", "is_pinned"}
# These write their first argument, or take only its shape.
_FIRST_UNREAD = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros"}
_FIRST_UNREAD |= {"new_ones", "new_full", "_foreach_copy_", "_foreach_zero_"}
# These touch only some elements of their first argument.
_GATHERS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_copy_", "index_add_"}
_READS_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
# A Triton kernel passes once over each tensor that it is given, apart from these.
_TRITON_PASSES = {
    "_triton_rope": {"q_ptr": 2, "k_ptr": 2},
    "_swiglu_backward_kernel": {"a_ptr": 2, "b_ptr": 2},
    "liger_cross_entropy_kernel": {"X_ptr": 3},
}
_WIDEST_ADAPTER = 64


class Estimate:
    """The clocks of the host and the device, and what the device's time went to."""

    def __init__(self):
        self.host = self.device = 0.0
        self.parts, self.operators, self.calls = Counter(), Counter(), Counter()
        self.waits, self.shapes = [], set()

    @property
    def seconds(self):
        return max(self.host, self.device)

    def launch(self, part, name, seconds):
        self.host += LAUNCH_SECONDS
        self.parts["idle"] += max(0.0, self.host - self.device)
        self.device = max(self.device, self.host) + seconds
        self.parts[part] += seconds
        self.operators[f"{part}: {name}"] += seconds
        self.calls[name] += 1

    def wait(self, name, phase):
        self.host = self.seconds
        self.waits.append((phase, name))


class Pricing(TorchDispatchMode):
    """Floats on the device are fake. Integers stay real, since code branches on ids and lengths."""

    def __init__(self, vocabulary):
        super().__init__()
        self.estimate, self.phase, self._vocabulary = Estimate(), "passes", vocabulary
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._library = torch.library.Library("aten", "IMPL")
        self._library.impl("scaled_dot_product_attention", _fused_attention, "AutogradCUDA")
        triton.JITFunction.run = lambda kernel, *args, **options: self._triton(
            kernel, args, options
        )
        import_utils.is_fake_tensor = lambda _: False  # transformers would skip what it waits for.
        torch.autograd.set_multithreading_enabled(False)

    def fake(self, like):
        return FakeTensor(
            self._fakes, torch.empty(like.shape, dtype=like.dtype, device="meta"), GPU
        )

    def take(self):
        """The estimate of all that has run since the last call."""
        taken, self.estimate = self.estimate, Estimate()
        return taken

    @contextlib.contextmanager
    def during(self, phase):
        before, self.phase = self.phase, phase
        yield
        self.phase = before

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":  # There is one rank, so they change nothing.
            return operator(*tree_map_only(FakeTensor, lambda _: torch.zeros(1).to(GPU), args))
        name, inputs = operator.overloadpacket.__name__, _tensors(args, kwargs)
        result = self._run(name, operator, args, kwargs, inputs)
        outputs = _tensors(result)
        if not any(tensor.is_cuda for tensor in inputs + outputs):
            return result
        crosses = name in ("_to_copy", "copy_") and inputs[-1].device != outputs[0].device
        made_from_a_list = name == "lift_fresh"
        if name in _READS_VALUES or made_from_a_list or (crosses and not _queued(args, kwargs)):
            self.estimate.wait(name, self.phase)
        elif not (operator.is_view or name in _FREE):
            self._price(name, operator, args, kwargs, inputs, outputs)
        return result

    def _run(self, name, operator, args, kwargs, inputs):
        target = kwargs.get("device") or (args[0].device if name == "copy_" else None)
        if not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            fresh = not inputs or name.startswith("new_") or name.endswith("_like")
            on_device = target.type == "cuda" if target else any(t.is_cuda for t in inputs)
            kind = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.float32)
            if not (fresh and on_device and kind.is_floating_point and name != "arange"):
                return operator(*args, **kwargs)
        elif name == "_local_scalar_dense":  # Every number is finite, and every check passes.
            return {torch.bool: True}.get(args[0].dtype, 1.0 if args[0].is_floating_point() else 0)
        elif name in ("allclose", "equal"):
            return True
        elif name == "_to_copy" and target and target.type == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        with self._fakes:
            return operator(*args, **kwargs)

    def _price(self, name, operator, args, kwargs, inputs, outputs):
        seconds = _moved(name, operator, args, kwargs, outputs) / BYTES_PER_SECOND
        part = "loss" if self._has_logits(inputs + outputs) else "elementwise"
        if name in _PRODUCTS:
            left, right = args[:2] if name == "_grouped_mm" else _tensors(args)[-2:]
            seconds = max(seconds, 2 * left.numel() * right.shape[-1] / PRODUCT_FLOPS)
            narrow = min(*left.shape[-2:], right.shape[-1]) <= _WIDEST_ADAPTER
            part = "loss" if part == "loss" else "adapters' products" if narrow else "products"
        elif "_attn" in name or "_attention" in name:
            part, seconds = "attention", max(seconds, _attention_seconds(operator, args, kwargs))
        self.estimate.shapes.update(tuple(tensor.shape) for tensor in outputs)
        self.estimate.launch("update" if self.phase == "update" else part, name, seconds)

    def _triton(self, kernel, args, options):
        given = dict(zip(kernel.arg_names, args, strict=False)) | options
        given = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
        assert all(tensor.is_cuda for tensor in given.values()), kernel
        passes = _TRITON_PASSES.get(kernel.__name__, {})
        moved = sum(_bytes(tensor) * passes.get(key, 1) for key, tensor in given.items())
        part = "loss" if self._has_logits(given.values()) else "Triton kernels"
        self.estimate.launch(part, kernel.__name__, moved / BYTES_PER_SECOND)

    def _has_logits(self, tensors):
        return any(self._vocabulary in tensor.shape for tensor in tensors)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _queued(args, kwargs):
    return kwargs.get("non_blocking") or args[-1] is True


def _bytes(tensor):
    """A dimension that is broadcast is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _moved(name, operator, args, kwargs, outputs):
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    others = sum(map(_bytes, _tensors(args[1:], kwargs)))
    if name in _GATHERS:
        return others + 2 * sum(map(_bytes, outputs))
    if name in _SCATTERS:
        return 2 * others
    if not outputs:  # It is a list operator that works in place.
        pairs = zip(operator._schema.arguments, args, strict=False)
        outputs = _tensors([value for one, value in pairs if one.alias_info])
    first = 0 if name in _FIRST_UNREAD else sum(map(_bytes, _tensors(args[:1])))
    return first + others + sum(map(_bytes, outputs))


def _attention_seconds(operator, args, kwargs):
    """Causal attention. Its backward pass has five products, where the forward pass has two."""
    names = (argument.name for argument in operator._schema.arguments)
    given, name = dict(zip(names, args, strict=False)) | kwargs, str(operator)
    query = given["query"]
    if "varlen" in name:
        lengths = given["cu_seq_q"].diff().tolist()
    else:
        lengths = [query.shape[2]] * len(query)
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    flops = 2 * pairs * query.shape[1] * query.shape[-1] * (5 if "backward" in name else 2)
    return flops / (CUDNN_FLOPS if "cudnn" in name else FLASH_FLOPS)


def _fused_attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    """The kernel that torch chooses on an H100, which a CPU build of it does not know."""
    inputs = (query, key, value)
    if not isinstance(query, FakeTensor):
        unfused = aten.scaled_dot_product_attention.default.decompose
        return unfused(*inputs, mask, dropout_p, is_causal, **options)
    if mask is not None or torch.backends.cuda.cudnn_sdp_enabled():
        return aten._scaled_dot_product_cudnn_attention(*inputs, mask, True, dropout_p, is_causal)[
            0
        ]
    return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal)[0]
