"""Writes checkpoints in the background: write, sync, then rename into `checkpoints`."""

import json
import os
import secrets
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from isotrain.runtime.grid import Grid
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import MetricsLog
from isotrain.support import randomness
from isotrain.support.errors import RunFailed, disk_advice
from isotrain.training.checkpoint import catalog
from isotrain.training.checkpoint.snapshot import Snapshot
from isotrain.training.checkpoint.transfer import HostCopier, write_safetensors

_STREAM_BYTES = 1 << 24


def sees_run_folder(folder: Path, grid: Grid) -> list[bool]:
    """For each rank, whether its folder is rank 0's. Every rank must call this."""
    staging = catalog.staging_folder(folder)
    token = [secrets.token_hex(8)]
    if grid.rank == 0:
        shutil.rmtree(staging, ignore_errors=True)  # what a killed run left
        staging.mkdir()
        (staging / token[0]).touch()
    if grid.world_size == 1:
        return [True]
    dist.broadcast_object_list(token, 0, group=grid.control_group)
    return [bool(seen) for seen in grid.gather((staging / token[0]).exists())]


class CheckpointWriter:
    """Every rank has a writer, and all call `save` for the same steps."""

    def __init__(self, run: Run, shared_disk: list[bool], log: MetricsLog | None) -> None:
        self._run, self._shared_disk, self._log = run, shared_disk, log
        self._staging = catalog.staging_folder(run.dir)
        # The thread needs its own process group, since its collectives interleave with training's.
        self._group = dist.new_group(backend="gloo") if run.world_size > 1 else None
        # A new thread starts on GPU 0, and would open a context there at its first copy.
        take_device = (
            partial(torch.cuda.set_device, run.device) if run.device.type == "cuda" else None
        )
        self._thread = ThreadPoolExecutor(1, "isotrain-checkpoint", take_device)
        self._copying: Future[Any] | None = None
        self._pending: Future[None] | None = None

    def save(self, name: str, snapshot: Snapshot, fields: dict[str, Any], *, copy: bool) -> None:
        """Start saving, with these `fields` in the manifest, and return at once.

        Call `wait` first, so that at most one copy is in memory. The state may change after
        `wait_for_copy`, which without `copy` waits until this rank's file is written.
        """
        copier, staging = HostCopier(self._run.device), self._staging / name
        copied = self._thread.submit(_copy_in_place, snapshot, copier) if copy else None
        part = self._thread.submit(self._write_part, staging, snapshot, copier)
        self._copying = copied or part
        self._pending = self._thread.submit(self._finish, staging, part, fields | snapshot.shared)

    def wait_for_copy(self) -> None:
        copying, self._copying = self._copying, None
        if copying:
            copying.result()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        if self._run.rank == 0 or not self._shared_disk[self._run.rank]:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _finish(self, staging: Path, written: Future[Any], fields: dict[str, Any]) -> None:
        """Rank 0 collects the parts and commits them. Every rank learns whether that failed."""
        rank, local_part = self._run.rank, written.result()
        parts = self._gather(local_part)
        first_error = next((part["error"] for part in parts if part["error"]), None)
        failure = self._broadcast_failure(first_error)
        if failure is None:
            if rank == 0:
                failure = self._receive_parts(staging, parts)
                failure = failure or self._commit(staging, _manifest(fields, parts))
            elif not self._shared_disk[rank]:
                self._send_part(staging / local_part["file"])
            if failure:
                shutil.rmtree(staging, ignore_errors=True)
            failure = self._broadcast_failure(failure)
        if failure or not self._shared_disk[rank]:
            shutil.rmtree(staging, ignore_errors=True)
        if failure:
            raise RunFailed(
                f"Could not save {self._run.dir / catalog.CHECKPOINTS / staging.name}: {failure}\n"
                f"Earlier checkpoints are intact. {disk_advice(failure)}, and run the same command "
                "again to resume."
            )

    def _write_part(self, staging: Path, snapshot: Snapshot, copier: HostCopier) -> dict[str, Any]:
        part = {"file": snapshot.file, "error": None, "optimizer": snapshot.optimizer}
        path = staging / snapshot.file
        try:
            staging.mkdir(parents=True, exist_ok=True)
            record = write_safetensors(snapshot.tensors, path, copier)
            snapshot.tensors.clear()
            _sync(path)
            return {**part, "record": record, "parameters": snapshot.parameters}
        except OSError as error:
            return {**part, "error": f"rank {self._run.rank} could not write {path}: {error}"}

    def _send_part(self, path: Path) -> None:
        with path.open("rb") as file:
            while block := bytearray(file.read(_STREAM_BYTES)):
                dist.send(torch.frombuffer(block, dtype=torch.uint8), 0, self._group)

    def _receive_parts(self, staging: Path, parts: list[dict[str, Any]]) -> str | None:
        failure = None
        for rank, part in enumerate(parts):
            if self._shared_disk[rank]:
                continue
            size = part["record"]["bytes"]
            for start in range(0, size, _STREAM_BYTES):
                block = torch.empty(min(_STREAM_BYTES, size - start), dtype=torch.uint8)
                dist.recv(block, rank, self._group)  # also after a failure, or the sender hangs
                try:
                    with (staging / part["file"]).open("ab") as file:
                        file.write(block.numpy().data)
                except OSError as error:
                    failure = failure or str(error)
            if not failure and catalog.file_record(staging / part["file"]) != part["record"]:
                failure = f"{part['file']} changed on its way from rank {rank}"
        return failure

    def _commit(self, staging: Path, manifest: dict[str, Any]) -> str | None:
        checkpoints = self._run.dir / catalog.CHECKPOINTS
        try:
            if self._log:
                self._log.sync()  # A resume needs the metrics of every step that it skips.
            (staging / catalog.MANIFEST).write_text(json.dumps(catalog.with_checksum(manifest)))
            for path in (*staging.iterdir(), staging):
                _sync(path)
            checkpoints.mkdir(exist_ok=True)
            staging.rename(checkpoints / staging.name)
            _sync(checkpoints)
            _sync(self._run.dir)
            if (keep := self._run.config.checkpoint.keep) != "all":
                catalog.prune(self._run.dir, keep)
        except OSError as error:
            return str(error)
        return None

    def _gather(self, part: dict[str, Any]) -> list[Any]:
        """On rank 0, every rank's part. Elsewhere, this rank's part repeated."""
        parts = [part] * self._run.world_size
        if self._group is not None:
            dist.gather_object(part, parts if self._run.rank == 0 else None, 0, self._group)
        return parts

    def _broadcast_failure(self, failure: str | None) -> str | None:
        """Give every rank the failure that rank 0 found, if any."""
        message = [failure]
        if self._group is not None:
            dist.broadcast_object_list(message, 0, self._group)
        return message[0]


def _copy_in_place(snapshot: Snapshot, copier: HostCopier) -> None:
    for key in snapshot.changing:
        snapshot.tensors[key] = copier.copy(snapshot.tensors[key])


def _manifest(fields: dict[str, Any], parts: list[dict[str, Any]]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for part in parts:
        for name, entry in part["parameters"].items():
            parameters.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    return {
        "format_version": catalog.FORMAT_VERSION,
        "randomness_version": randomness.VERSION,
        **fields,
        "optimizer": next(part["optimizer"] for part in parts if part["optimizer"]),
        "files": {part["file"]: part["record"] for part in parts},
        "parameters": parameters,
    }


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
