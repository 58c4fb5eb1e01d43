"""What the launcher learns about this machine without importing torch."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def cuda_present() -> bool:
    """Whether a GPU driver shows this process a device. `dxg` is WSL's, and `kfd` is AMD's."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))


def nvidia_present() -> bool:
    """Whether there is an NVIDIA GPU. Unlike `cuda_present`, it ignores integrated graphics."""
    signs = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
    return cuda_present() and any(Path(sign).exists() for sign in signs)


def usable_cores() -> int:
    """Cores that this process may run on, cut down to its container's CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, math.floor(min([cores, *cpu_quotas(CGROUPS, _read("/proc/self/cgroup"))])))


def cpu_quotas(root: Path, membership: str) -> Iterator[float]:
    """The limit, in cores, of each cgroup that holds this process (cgroup v2 or v1)."""
    for folder in _cgroups(root, membership, "cpu"):
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and all(number.isdigit() for number in limit):
            yield int(limit[0]) / int(limit[1])


def total_memory() -> int:
    """This machine's memory in bytes, cut down to the limit of this process's container or job."""
    limits = memory_limits(CGROUPS, _read("/proc/self/cgroup"))
    return min([psutil.virtual_memory().total, *(limit for limit, _ in limits)])


def free_memory() -> int:
    limits = memory_limits(CGROUPS, _read("/proc/self/cgroup"))
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in limits)])


def memory_limits(root: Path, membership: str) -> Iterator[tuple[int, int]]:
    """Each cgroup's memory limit, and its usage without the page cache (cgroup v2 or v1)."""
    for folder in _cgroups(root, membership, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            held = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
            yield int(limit), sum(int(counts.get(key, 0)) for key in held)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, by the innermost counter found."""
    folders = _cgroups(CGROUPS, _read("/proc/self/cgroup"), "memory")
    files = [
        folder / name for folder in folders for name in ("memory.events", "memory.oom_control")
    ]
    for file in [*files, Path("/proc/vmstat")]:
        for line in _read(file).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _cgroups(root: Path, membership: str, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, innermost first."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inside = Path(group.lstrip("/"))
            for ancestor in (inside, *inside.parents):
                yield root / (controller if controllers else "") / ancestor


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
