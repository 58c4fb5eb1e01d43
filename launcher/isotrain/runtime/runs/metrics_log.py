"""metrics.jsonl, and its copy for TensorBoard."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from isotrain.support.errors import RunFailed, disk_advice

METRICS = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Every whole line. A killed run may have left half of one."""
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    records = []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            break  # after a power cut, the unsynced end may hold anything
    return records


def plain(value: Any) -> Any:
    """A value as strict JSON has it: tensors become numbers, and NaN becomes null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


class MetricsLog:
    """Opens after `kept_steps`, dropping later lines, since those steps will run again."""

    def __init__(self, folder: Path, kept_steps: int, tensorboard: bool) -> None:
        self._path = folder / METRICS
        kept = sum(record["step"] <= kept_steps for record in read_metrics(folder))
        self._file = self._path.open("a+b", buffering=0)
        self._file.seek(0)
        self._file.truncate(sum(len(line) + 1 for line in self._file.read().split(b"\n")[:kept]))
        self._events = _Events(folder / "logs" / "tensorboard", kept_steps) if tensorboard else None

    def write(self, metrics: dict[str, Any]) -> None:
        record = plain(metrics)
        line = json.dumps(record).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise RunFailed(
                f"Could not write {self._path}: {error.strerror}. {disk_advice(error)}, and run "
                "the same command again to resume."
            ) from error
        if self._events:
            self._events.write(record)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        if self._events:
            self._events.close()


class _Events:
    """Writes one event a step. TensorBoard's writer needs a thread, and an event for each key."""

    def __init__(self, folder: Path, kept_steps: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._event, self._writer = event_pb2.Event, RecordWriter(path.open("wb"))
        self._add(self._event(file_version="brain.Event:2"))
        # Tells TensorBoard to forget the steps that an interrupted run logged past its checkpoint.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(self._event(step=kept_steps + 1, session_log=start))

    def write(self, record: dict[str, Any]) -> None:
        event = self._event(step=record["step"])
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                event.summary.value.add(tag=key, simple_value=value)
        self._add(event)

    def close(self) -> None:
        self._writer.close()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
        self._writer.flush()
