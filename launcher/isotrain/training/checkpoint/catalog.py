"""The checkpoints of a run folder: their manifests, which are sound, and which to keep."""

import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from isotrain.support.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
STAGING = ".saving"
_READERS = 16  # a cluster's disk gives one stream a fraction of its rate
_DAMAGED = "damaged-checkpoints"
_NAME = re.compile(r"step-\d+(-unevaluated)?")


class Damaged(Exception):
    """A checkpoint that is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])


def checkpoint_name(step: int, evaluated: bool) -> str:
    return f"step-{step:08d}" + ("" if evaluated else "-unevaluated")


def staging_folder(folder: Path) -> Path:
    """Where a checkpoint is written, before it is renamed into `checkpoints`."""
    return _same_disk(folder) / STAGING


def _same_disk(folder: Path) -> Path:
    """A folder on the checkpoints' disk, since a rename cannot cross disks."""
    checkpoints = folder / CHECKPOINTS
    elsewhere = checkpoints.is_dir() and (checkpoints.is_symlink() or checkpoints.is_mount())
    return checkpoints if elsewhere else folder


def checkpoint_paths(folder: Path) -> list[Path]:
    """Newest first. A step's evaluated checkpoint comes before its unevaluated one."""
    paths = [path for path in (folder / CHECKPOINTS).glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(paths, key=lambda path: (-step_of(path), path.name))


def file_record(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}


def with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest with a checksum of the rest of it."""
    content = json.loads(json.dumps({k: v for k, v in manifest.items() if k != "checksum"}))
    text = json.dumps(content, sort_keys=True)
    return {**content, "checksum": xxhash.xxh3_128_hexdigest(text.encode())}


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and check the manifest, but not the files that it lists."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(f"{MANIFEST} is missing or cut short") from error
    if not isinstance(manifest, dict):
        raise Damaged(f"{MANIFEST} is not a manifest")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version}, and this Isotrain reads up to "
            f"{FORMAT_VERSION}. Upgrade Isotrain."
        )
    if with_checksum(manifest)["checksum"] != manifest.get("checksum"):
        raise Damaged(f"{MANIFEST} fails its checksum")
    return Checkpoint(path, manifest)


def verified_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    files = checkpoint.manifest["files"]
    for name, record in files.items():
        if not (path / name).is_file():
            raise Damaged(f"{name} is missing")
        if (size := (path / name).stat().st_size) != record["bytes"]:
            raise Damaged(f"{name} has {size} of its {record['bytes']} bytes")
    with ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(file_record, (path / name for name in files))
        for name, record in zip(files, found, strict=True):
            if record != files[name]:
                raise Damaged(f"{name} fails its checksum")
    return checkpoint


def newest_checkpoint(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint; None if the run has never saved."""
    damage = []
    for path in checkpoint_paths(folder):
        try:
            checkpoint = verified_checkpoint(path)
        except Damaged as error:
            damage.append(f"{path} is damaged: {error}.")
            continue
        for text in damage:
            warn(f"Warning: {text} Falling back to step {checkpoint.step}.")
        return checkpoint
    if damage:
        raise UserError(
            *damage, "No checkpoint is sound. Restore one from a copy, or use a new run.dir."
        )
    return None


def checkpoint_at(folder: Path, step: int) -> Checkpoint:
    paths = checkpoint_paths(folder)
    for path in paths:
        if step_of(path) == step:
            try:
                return verified_checkpoint(path)
            except Damaged as error:
                raise UserError(f"{path} is damaged: {error}. Use another step.") from error
    steps = ", ".join(str(step) for step in sorted({step_of(path) for path in paths})) or "none"
    raise UserError(f"{folder} has no checkpoint of step {step}. It has: {steps}.")


def result_checkpoint(folder: Path, warn: Callable[[str], None], fresh: bool = False) -> Checkpoint:
    """The checkpoint that stands for the run: the one that a plugin chose, else the newest.

    `fresh` says that the newest has just been written or verified, so its files are not hashed.
    """
    newest = (
        read_checkpoint(checkpoint_paths(folder)[0]) if fresh else newest_checkpoint(folder, warn)
    )
    if newest is None and (folder / "model").is_dir():
        raise UserError(f"{folder} has no checkpoints left. Its result is in {folder / 'model'}.")
    if newest is None:
        raise UserError(f"{folder} has no checkpoint yet. Train first, or set checkpoint.every.")
    chosen = newest.manifest["chosen_step"]
    return newest if chosen in (None, newest.step) else checkpoint_at(folder, chosen)


def set_aside_after(folder: Path, sound: Checkpoint) -> None:
    """Move newer checkpoints, which were found damaged, out of the way of their replacements."""
    for path in checkpoint_paths(folder):
        if path.name == sound.path.name:
            return
        target = _same_disk(folder) / _DAMAGED / path.name
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        path.rename(target)


def prune(folder: Path, keep: int) -> None:
    """Keep the newest `keep` scheduled checkpoints, and those that they name as chosen.

    A checkpoint saved on a stop never evicts a scheduled one. Once a scheduled one follows it, it
    stays only while fewer than `keep` others do.
    """
    paths, scheduled = checkpoint_paths(folder), 0
    kept, chosen = set[Path](), set[int | None]()
    for path in paths:
        if scheduled == keep:
            break
        try:
            manifest = read_checkpoint(path).manifest
        except Damaged:
            return  # An older checkpoint may be needed in its place.
        is_scheduled = manifest.get("scheduled", True)  # Format 1 may lack the key.
        if is_scheduled or (scheduled == 0 and len(kept) < keep):
            kept.add(path)
            chosen.add(manifest["chosen_step"])
        if is_scheduled:
            scheduled += 1
    spare = max(0, keep - len(kept))
    for path in [path for path in paths if path not in kept][spare:]:
        if step_of(path) not in chosen:
            # Rename it first, so that a kill leaves no half-deleted checkpoint to be found.
            doomed = path.rename(staging_folder(folder) / f"old-{path.name}")
            shutil.rmtree(doomed)


def step_of(path: Path) -> int:
    return int(path.name.split("-")[1])
