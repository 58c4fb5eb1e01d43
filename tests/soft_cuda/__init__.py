"""Eight "cuda" devices for a CPU build of torch. docs/gpus.md says what they show.

These variables change them:
    SOFT_CUDA_BYTES       each device's memory; 80 GiB by default
    SOFT_CUDA_CAPABILITY  such as 8.0; 9.0 by default
    SOFT_CUDA_DRIVER      shows /dev/nvidiactl, so that ranks start cold as on a real host
    SOFT_CUDA_FP32_FLASH  lets flash attention take fp32, for tests with tight tolerances
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
_TORCH = "2.13"  # The device is built on torch's C++ internals.


def is_active():
    return "SOFT_CUDA_LIBRARY" in os.environ


def obstacle():
    """Why the device cannot be built here, or None."""
    built_with_cuda = any((_torch_folder() / "lib").glob("libtorch_cuda.*"))
    if built_with_cuda or not version("torch").startswith(f"{_TORCH}."):
        return f"the soft CUDA device needs a CPU build of torch {_TORCH}"
    return None if shutil.which("g++") else "the soft CUDA device needs g++"


def environment():
    """The variables that give a new Python process the device. The first call builds it."""
    paths = [HERE / "site", HERE.parent, os.environ.get("PYTHONPATH")]
    return {
        "SOFT_CUDA_LIBRARY": str(_built()),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "DS_ACCELERATOR": "cuda",
    }


@functools.cache
def library():
    loaded = ctypes.CDLL(os.environ["SOFT_CUDA_LIBRARY"])
    for name in ("count_launches", "count_waits", "bytes_held", "bytes_at_peak"):
        getattr(loaded, name).restype = ctypes.c_int64
    loaded.has_context.restype = ctypes.c_bool
    return loaded


def counts():
    """This process's kernel launches and waits for the device, so far."""
    return {"launches": library().count_launches(), "waits": library().count_waits()}


def _torch_folder():
    return Path(find_spec("torch").submodule_search_locations[0])


def _built():
    torch, source = _torch_folder(), HERE / "device.cpp"
    key = hashlib.sha256(f"{torch}{version('torch')}{source.read_text()}".encode()).hexdigest()
    path = HERE / "build" / f"device-{key[:16]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", source, f"-I{torch}/include"]
        command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(path)
    return path
