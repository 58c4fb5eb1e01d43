"""Takes one step on fake CUDA tensors, and prints what would have stalled or swamped a GPU.

    python fake_step.py LIBRARY OVERRIDES...

LIBRARY is phantom_gpu.cpp, compiled. A device mismatch raises. DeepSpeed needs real values, so the
engine's own loop drives a stand-in for it.
"""

import contextlib
import ctypes
import json
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

ctypes.CDLL(sys.argv[1])

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402
from liger_kernel.ops import rms_norm, swiglu  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from transformers.utils import import_utils  # noqa: E402

from isotrain import Row  # noqa: E402
from isotrain.compose.compose import compose  # noqa: E402
from isotrain.context.run import Run  # noqa: E402
from isotrain.engine.accumulation import GradientSums  # noqa: E402
from isotrain.engine.plain import PlainEngine  # noqa: E402
from isotrain.loss import choice as loss  # noqa: E402
from isotrain.loss.cross_entropy import Head  # noqa: E402
from isotrain.loss.teacher import teacher_output  # noqa: E402
from isotrain.plan.workload import Workload  # noqa: E402
from isotrain.probes.attention import choose_attention  # noqa: E402
from isotrain.probes.facts import active_plugins  # noqa: E402
from isotrain.probes.head import choose_head  # noqa: E402
from isotrain.probes.probe import probe_model  # noqa: E402
from isotrain.training.model import transformed_skeleton  # noqa: E402

aten, GPU = torch.ops.aten, torch.device("cuda", 0)
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LONG = 300  # a dimension above this is one of the model's sizes, or follows from the rows' lengths
# Chats that are joined, packed rows, one long row, and a filler.
MICRO_BATCHES = [[(701,), (353,), (997,)], [(911, 1013), (1523, 307)], [(2039,)], []]
OF_PAIRS = [[(701, 353), (997, 311)], []]


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Watch(TorchDispatchMode):
    def __init__(self, model_sizes):
        super().__init__()
        self.sizes, self.in_passes, self.pinned = model_sizes, False, []
        self.operators, self.kernels, self.waits, self.squares = Counter(), Counter(), [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._pin_memory.default:
            self.pinned.append(args[0].clone())
            return self.pinned[-1]
        self.operators[str(operator)] += 1
        on_gpu = any(tensor.is_cuda for tensor in tensors(args, kwargs))
        indexes_by_number = operator is aten.index.Tensor and all(
            index.dtype != torch.bool for index in tensors(args[1])
        )
        if on_gpu and NEEDS_VALUES & set(operator.tags) and not indexes_by_number:
            self.wait(operator)
            if operator is aten._local_scalar_dense.default:
                return 0
        result = operator(*args, **kwargs)
        if operator in (aten._to_copy.default, aten.copy_.default, aten.lift_fresh.default):
            source = args[-1] if operator is not aten.copy_.default else args[1]
            queued = kwargs.get("non_blocking") and any(source is one for one in self.pinned)
            made_there = operator is aten.lift_fresh.default and result.is_cuda
            if made_there or (source.device != result.device and not queued):
                self.wait(operator)
        for tensor in tensors(result):
            if sum(size > LONG and size not in self.sizes for size in tensor.shape) > 1:
                self.squares.add(tuple(tensor.shape))
        return result

    def wait(self, operator):
        if self.in_passes:
            self.waits.append(str(operator))

    @contextlib.contextmanager
    def passes(self):
        self.in_passes = True
        yield
        self.in_passes = False

    def launch(self, kernel, *args, **kwargs):
        assert all(tensor.is_cuda for tensor in tensors(args, kwargs)), kernel
        self.kernels[kernel.__name__] += 1


def without_a_driver(watch):
    torch.autograd.set_multithreading_enabled(False)
    triton.JITFunction.run = lambda kernel, *args, **kwargs: watch.launch(kernel, *args, **kwargs)
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=132)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    rms_norm.device_context = swiglu.device_context = contextlib.nullcontext
    import_utils.is_fake_tensor = lambda _: False  # or transformers would skip what it waits for
    # A run's very first micro-batch reads one result, to check the chunked loss.
    loss._CheckedOnce._try = lambda once, forward, batch: once._chunked(forward, batch)


def onto_the_gpu(model):
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            new = torch.empty(old.shape, dtype=old.dtype, device=GPU)
            module._parameters[name] = torch.nn.Parameter(new, old.requires_grad)
        for name, old in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(old.shape, dtype=old.dtype, device=GPU)


def engine_of(run, summed_loss, around_step):
    model, engine = run.model, PlainEngine.__new__(PlainEngine)

    def deepspeed(**inputs):
        return model(**inputs)

    vars(deepspeed).update(
        module=model,
        optimizer=None,
        backward=lambda value, **_: value.backward(),
        get_data_types=lambda: (run.dtype, run.dtype),
        set_gradient_accumulation_boundary=lambda last: None,
        step=lambda: None,
        zero_optimization_stage=lambda: 0,
    )
    vars(engine).update(
        deepspeed=deepspeed,
        sums=GradientSums(deepspeed, model.parameters()),
        _run=run,
        _loss=summed_loss,
        _around_step=around_step,
        _update=SimpleNamespace(loss_weight=lambda tokens: 1 / tokens, norm=0.0),
    )
    return engine


def main():
    config = compose(sys.argv[2:])
    workload = Workload.of_config(config, "cuda")
    description, facts = workload.description, workload.facts
    plugins, probe = active_plugins(config, facts, [])[0], probe_model(description)
    route = choose_attention(probe, description, config, facts).route
    run = Run(config, None, lambda: description, GPU, attention=route, micro_tokens=4096)
    run.plugins = plugins
    model = transformed_skeleton(run)

    def collated(rows):
        ids = [np.arange(sum(row)) for row in rows]
        examples = [Row(one, one, row) for one, row in zip(ids, rows, strict=True)]
        return plugins.chain("transform_batch", "batch", batch=run.collator(examples), run=run)

    if run.task.needs_reference:
        batches = [replace(collated(rows), reference=(-9.0,) * 2 * len(rows)) for rows in OF_PAIRS]
    else:
        batches = [collated(rows) for rows in MICRO_BATCHES]
    assert all(batch.example_lengths for batch in batches)  # numpy cannot read under a fake mode
    watch = Watch({size for parameter in model.parameters() for size in parameter.shape})
    without_a_driver(watch)
    summed_loss = loss.build_loss(run, choose_head(probe, run.task, config, plugins)[0])
    if teacher := workload.teacher:
        frozen, head = teacher.skeleton.eval(), Head(**teacher.as_teacher.head)

        def taught(batch):
            return teacher_output(frozen, head, run.with_boundaries(frozen, batch), batch)

        run.teacher = taught
    with FakeTensorMode(allow_non_fake_inputs=True):
        onto_the_gpu(torch.nn.ModuleList([model, frozen] if teacher else [model]))
        with watch:
            engine_of(run, summed_loss, watch.passes).train(batches, 1000.0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = {
        "plugins": plugins.names,
        "attention": route,
        "parameters": facts.parameters,
        "gradients": sorted({f"{p.grad.device} {p.grad.dtype}" for p in trained}),
        "varlen_calls": watch.operators["torch_attn._varlen_attn.default"],
        "kernels": watch.kernels,
        "waits": watch.waits,
        "squares": sorted(watch.squares),
    }
    print(json.dumps(found))


main()
