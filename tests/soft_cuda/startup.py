"""Gives a process the devices as soon as it imports torch."""

import importlib.util
import os
import sys

import soft_cuda


def install():
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if os.environ.get("SOFT_CUDA_DRIVER"):
        os.stat = _stat
    sys.meta_path[:0] = [
        _AroundImport("torch", _torch),
        _AroundImport("bitsandbytes", _bitsandbytes),
        _AroundImport("triton.runtime.interpreter", _interpreter),
    ]


class _AroundImport:
    """Runs `wrap(load)` in place of one module's own loading."""

    def __init__(self, name, wrap):
        self._name, self._wrap = name, wrap

    def find_spec(self, name, path=None, target=None):
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._wrap(lambda: load(module))
        return spec


def _torch(load):
    soft_cuda.library()  # It registers its hooks, which torch looks up once, as it loads.
    load()
    from soft_cuda import kernels, nccl, runtime

    runtime.install()
    nccl.install()
    kernels.install()


def _bitsandbytes(load):
    """Its CUDA kernels cannot run here, so it is left with its portable ones."""
    import torch

    available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        load()
    finally:
        torch.cuda.is_available = available


def _interpreter(load):
    """An interpreted kernel counts as one launch, though its tensors visit the host."""
    load()
    executor = sys.modules["triton.runtime.interpreter"].GridExecutor

    def launch(*args, run=executor.__call__, **options):
        before = soft_cuda.counts()
        run(*args, **options)
        soft_cuda.library().set_counts(before["launches"] + 1, before["waits"])

    executor.__call__ = launch


def _stat(path, *args, real=os.stat, **options):
    return real(os.devnull if str(path) == "/dev/nvidiactl" else path, *args, **options)
