"""`torch.cuda` for the devices of device.cpp. It has only the parts that have been needed."""

import contextlib
import ctypes
import os
import time
from types import SimpleNamespace

import torch

from soft_cuda import library

DEVICES = 8


class Stream:
    """All work is done at once, so streams order nothing."""

    cuda_stream = 0

    def __init__(self, device=None, *_, **__):
        self.device = torch.device("cuda", _index(device))

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        library().add_wait()

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True


class Event:
    def __init__(self, *_, **__):
        self.record()

    def record(self, stream=None):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


def install():
    device = library()
    device.install(ctypes.c_int64(_capacity()))

    def held(where=None):
        return device.bytes_held(_index(where))

    def peak(where=None):
        return device.bytes_at_peak(_index(where))

    def free_and_total(where=None):
        device.open_context(_index(where))
        return _capacity() - held(where), _capacity()

    def seed(value):
        device.seed(ctypes.c_uint64(value % 2**64))

    vars(torch.cuda).update(
        _lazy_init=_always(None),
        _lazy_call=lambda call, **_: call(),
        init=_always(None),
        empty_cache=_always(None),
        synchronize=lambda where=None: Stream(where).synchronize(),
        is_available=_always(True),
        is_initialized=_always(True),
        is_bf16_supported=lambda *_, **__: _capability() >= (8, 0),
        is_current_stream_capturing=_always(False),
        device_count=_always(DEVICES),
        get_device_properties=_properties,
        get_device_name=_always("soft CUDA"),
        get_device_capability=_capability,
        current_device=lambda: device.get_device(),
        set_device=_set_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        default_stream=Stream,
        stream=_on_stream,
        manual_seed=seed,
        manual_seed_all=seed,
        default_generators=(torch.Generator(),) * DEVICES,
        get_rng_state=lambda *_: _rng_state(),
        set_rng_state=lambda state, *_: _rng_state(state),
        memory_allocated=held,
        memory_reserved=held,
        max_memory_allocated=peak,
        max_memory_reserved=peak,
        reset_peak_memory_stats=lambda where=None: device.reset_peak(_index(where)),
        memory_stats=_always({}),
        mem_get_info=free_and_total,
    )
    torch._C._cuda_hasPrimaryContext = lambda index: device.has_context(index)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _always(None)
    torch.Tensor.record_stream = _always(None)


def _always(value):
    return lambda *_, **__: value


def _capacity():
    return int(os.environ.get("SOFT_CUDA_BYTES", 80 * 2**30))


def _capability(*_, **__):
    return tuple(map(int, os.environ.get("SOFT_CUDA_CAPABILITY", "9.0").split(".")))


def _properties(*_, **__):
    major, minor = _capability()
    return SimpleNamespace(
        name="soft CUDA",
        uuid="0",
        major=major,
        minor=minor,
        total_memory=_capacity(),
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        clock_rate=1980000,
        L2_cache_size=50 << 20,
    )


def _index(device):
    number = device if isinstance(device, int) else torch.device(device or "cuda").index
    return library().get_device() if number is None or number < 0 else number


def _exchange_device(device):
    before = library().get_device()
    library().set_device(_index(device))
    return before


def _set_device(device):
    _exchange_device(device)
    library().open_context(_index(None))


def _on_stream(stream):
    """torch's own context ends by setting this thread's device, which opens a context there."""
    if stream is not None:
        library().open_context(_index(None))
    return contextlib.nullcontext()


def _rng_state(state=None):
    own = torch.empty(len(torch.get_rng_state()), dtype=torch.uint8) if state is None else state
    library().rng_state(ctypes.c_void_p(own.data_ptr()), len(own), state is not None)
    return own
