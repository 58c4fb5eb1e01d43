"""Claiming a run's folder, and the files in it that the launcher writes."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from isotrain.config.former_keys import is_former
from isotrain.config.user_files import INPUTS, is_input
from isotrain.config.yaml_file import read_yaml
from isotrain.runtime.runs import trust
from isotrain.support.errors import RunFailed, UserError, disk_advice
from isotrain.support.files import replacing

CONFIG = "config.yaml"
FORMER_CONFIG = "config-0.1.yaml"  # the original config of a resumed run from Isotrain 0.1
NO_RUN = Path(os.devnull)  # stands for the folder of a model that is not a run's
LOCK = ".lock"
UNFINISHED = ".unfinished"  # It exists from the start of training until model/ is written.
REFERENCE = ".reference.safetensors"  # Reference log-probabilities, saved before any checkpoint.
_PARTIAL_CONFIG = ".config.yaml.partial"
_SECTIONS = {"model", "data", "train", "optimizer", "schedule", "parallel", "checkpoint"}
_NOT_CONTENT = {LOCK, _PARTIAL_CONFIG, "lost+found", ".DS_Store"}
_LOCK_SECONDS = 3.0  # the ranks of a killed launcher hold the lock until they are gone


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[int]:
    """Check, create and lock a run's folder, and remove it again if nothing was written.

    Yields the lock's descriptor. The lock lasts while any process holds a copy of it.
    """
    check(folder)
    busy = (
        f"Another launch is running in {folder}. Wait for it to end, stop it, "
        "or give this one its own run.dir."
    )
    with scratch(folder), exclusive(folder / LOCK, busy) as lock:
        yield lock


@contextlib.contextmanager
def exclusive(path: Path, busy: str) -> Iterator[int]:
    """Create and lock a file, and remove it afterwards. Raises UserError(busy) if it is locked."""
    lock = _lock(path, busy)
    try:
        yield lock
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(lock)


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[None]:
    """Create a folder and its parents, and remove those of them that are empty at the end."""
    created = []
    try:
        try:
            created = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise _unusable(folder, error) from None
        yield
    finally:
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()


def check(folder: Path) -> None:
    """Refuse a folder that is neither empty nor a run's."""
    try:
        if not folder.exists():
            return
        if not folder.is_dir():
            raise UserError(f"run.dir={folder} is a file. Name a new or empty folder.")
        content = sorted(path.name for path in folder.iterdir() if not _is_blank(path))
        if not content or _is_run(folder):
            return
    except OSError as error:
        raise _unusable(folder, error) from None
    examples = ", ".join(content[:3]) + (", ..." if len(content) > 3 else "")
    raise UserError(
        f"run.dir={folder} holds files that are not an Isotrain run ({examples}). "
        "Nothing was changed. Name a new or empty folder."
    )


def begin(folder: Path, config_text: str, steps: int | None = None) -> None:
    """Write config.yaml, and note that model/ is now behind the training."""
    try:
        (folder / "logs").mkdir(exist_ok=True)
        if former_values(folder) and not (folder / FORMER_CONFIG).exists():
            with replacing(folder / FORMER_CONFIG) as path:
                shutil.copyfile(folder / CONFIG, path)
        with replacing(folder / CONFIG) as path, path.open("w", encoding="utf-8") as file:
            file.write(config_text)
            file.flush()
            os.fsync(file.fileno())
        (folder / UNFINISHED).write_text(json.dumps({"state": "running", "steps": steps}))
        trust.remember(folder / CONFIG)
    except OSError as error:
        with contextlib.suppress(OSError):
            (folder / _PARTIAL_CONFIG).unlink()
        raise RunFailed(
            f"Could not write {folder / CONFIG}: {error.strerror}. "
            f"{disk_advice(error)}, or choose another run.dir."
        ) from None


def record_end(folder: Path, state: str, cause: str) -> None:
    """Note why the run ended before it was finished. A full disk must not hide that cause."""
    with contextlib.suppress(OSError, ValueError):
        known = json.loads((folder / UNFINISHED).read_bytes())
        with replacing(folder / UNFINISHED) as path:
            path.write_text(json.dumps(known | {"state": state, "cause": cause}))


def is_claimed(folder: Path) -> bool:
    """Whether a launch holds the folder now. A launch that meets this look tries again."""
    try:
        with (folder / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def former_values(folder: Path) -> dict[str, Any]:
    """What Isotrain 0.1 saved as this run's config. It is empty for a later run."""
    for path in (folder / FORMER_CONFIG, folder / CONFIG):
        if path.is_file():
            values = read_yaml(path).values
            return values if is_former(values) else {}
    return {}


def complete(folder: Path) -> None:
    (folder / REFERENCE).unlink(missing_ok=True)
    (folder / UNFINISHED).unlink(missing_ok=True)


def saved_work(folder: Path) -> object:
    """A value that changes whenever the run saves something that a resume will use."""
    reference = folder / REFERENCE
    scored_at = reference.stat().st_mtime_ns if reference.is_file() else 0
    return scored_at, sorted(folder.glob("checkpoints/step-*"))


def is_complete(folder: Path) -> bool:
    """Whether summary.json and model/ both come from the end of the latest training."""
    results = (folder / "summary.json").is_file() and (folder / "model").is_dir()
    return results and not (folder / UNFINISHED).exists()


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    try:
        summary: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise RunFailed(
            f"Could not read {path}: {error}. Delete it, and the same command writes it again."
        ) from None
    return summary


def has_model(folder: Path) -> bool:
    """Whether the run has finished at some time, even if it was extended since."""
    return any(
        (folder / "model" / name).is_file() for name in ("config.json", "adapter_config.json")
    )


def has_run_files(folder: Path) -> bool:
    """Whether a run has written here. A config.yaml on its own may be the user's recipe."""
    written = ("logs", "checkpoints", "metrics.jsonl")
    return (folder / CONFIG).is_file() and any((folder / name).exists() for name in written)


def _is_blank(path: Path) -> bool:
    """A scheduler's logs, a script's inputs and a link for checkpoints may come before the run."""
    if path.name == "logs" and path.is_dir():
        return all(inner.name == "slurm" for inner in path.iterdir())
    if path.name == "checkpoints" and path.is_dir():
        return all(map(_is_blank, path.iterdir()))
    if path.name == INPUTS and path.is_dir():
        return all(is_input(inner.name) for inner in path.iterdir())
    return path.name in _NOT_CONTENT or (path.name == "checkpoints" and path.is_symlink())


def _is_run(folder: Path) -> bool:
    if not has_run_files(folder):
        return False
    try:
        saved = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(saved, dict) and saved.keys() >= _SECTIONS


def _lock(path: Path, busy: str) -> int:
    folder = path.parent
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)  # a refused launch may have just removed it
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise _unusable(folder, error) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have unlinked the file between our two calls.
            if os.path.samestat(os.fstat(lock), path.stat()):
                return lock
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            os.close(lock)
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise _unusable(folder, error) from None
            raise UserError(
                f"run.dir={folder} is on a file system without locks, so nothing would keep two "
                "launches out of one folder. Use another disk, or mount this one with `flock`."
            ) from None
        os.close(lock)
        if time.monotonic() > deadline:
            raise UserError(busy)
        time.sleep(0.1)


def _unusable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot use run.dir={folder}: {error.strerror}. Name another folder.")
