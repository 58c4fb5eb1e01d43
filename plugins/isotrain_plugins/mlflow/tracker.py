"""One MLflow run. A thread sends its metrics, so a slow or lost server never holds a step up."""

import os
import re
import threading
import time
from collections import deque
from itertools import islice
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from isotrain import Run, UserError, flattened

_BATCH = 1000  # the most metrics that MLflow takes at once
_LONGEST_VALUE = 6000  # the most characters of a parameter that MLflow keeps
_SEND_SECONDS = 2.0
_NOT_IN_A_NAME = re.compile(r"[^\w./ -]")


class Tracker:
    def __init__(self, run: Run, uri: str, earlier: str | None) -> None:
        self._note = run.note
        try:
            self._client = MlflowClient(uri)
            resumed = self._resume(earlier) if earlier else None
            record = resumed or self._create(run)
            self.id: str = record.info.run_id
            self._log_config(run, record.data.params)
        except (MlflowException, OSError) as error:
            raise UserError(
                f"plugins.mlflow could not start its run: {error}\n"
                "Check plugins.mlflow.uri, or MLFLOW_TRACKING_URI on host 0."
            ) from error
        self._metrics: deque[Metric] = deque()
        self._tables: deque[tuple[str, Any]] = deque()
        self._digest = self._sent_digest = ""
        self._warned = False
        self._ending = threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._sender.start()

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        now = int(time.time() * 1000)
        for key, value in metrics.items():
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, int | float) and key != "step":
                self._metrics.append(Metric(_name(key), float(value), now, step))
            elif key == "digest":  # An exact run has one at every step, too many to upload.
                self._digest = value
            elif isinstance(value, list | dict | str):
                self._tables.append((f"{_name(key)}/step-{step:08d}.json", {key: value}))

    def end(self, status: str) -> None:
        self._ending.set()
        self._sender.join()
        try:
            self._send()
            self._client.set_terminated(self.id, status)
        except Exception as error:
            unsent = len(self._metrics) + len(self._tables)
            self._note(
                f"Warning: mlflow could not end its run, and {unsent} values were not sent "
                f"({error}). metrics.jsonl has them all."
            )

    def _keep_sending(self) -> None:
        while not self._ending.wait(_SEND_SECONDS):
            try:
                self._send()
            except Exception as error:
                if not self._warned:
                    self._note(f"Warning: mlflow cannot log, and keeps trying: {error}")
                self._warned = True

    def _send(self) -> None:
        """An item leaves its queue only after it is sent, so a failure loses nothing."""
        while batch := list(islice(self._metrics.copy(), _BATCH)):
            self._client.log_batch(self.id, metrics=batch, synchronous=True)
            for _ in batch:
                self._metrics.popleft()
        if (digest := self._digest) != self._sent_digest:
            self._client.set_tag(self.id, "digest", digest, synchronous=True)
            self._sent_digest = digest
        while self._tables:
            path, content = self._tables[0]
            self._client.log_dict(self.id, content, path)
            self._tables.popleft()

    def _resume(self, earlier: str) -> Any:
        """None if the store does not have that run, as after a move to another server."""
        try:
            record = self._client.get_run(earlier)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            record = None
        if record is None or record.info.lifecycle_stage != "active":
            self._note(f"mlflow: run {earlier} is not in this store, so a new one starts.")
            return None
        self._client.update_run(earlier, status="RUNNING")
        return record

    def _create(self, run: Run) -> Any:
        options, client = run.config.plugins.mlflow, self._client
        name = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "isotrain"
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                    raise
        experiment = client.get_experiment_by_name(name)
        assert experiment is not None
        title = options.name or run.dir.resolve().name
        return client.create_run(experiment.experiment_id, tags=options.tags, run_name=title)

    def _log_config(self, run: Run, logged: dict[str, str]) -> None:
        """MLflow's parameters are immutable, so a setting that a resume changed becomes a tag."""
        settings = flattened(yaml.safe_load((run.dir / "config.yaml").read_bytes()))
        values = {_name(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        new = [Param(key, value) for key, value in values.items() if key not in logged]
        changed = [RunTag(key, v) for key, v in values.items() if logged.get(key, v) != v]
        self._client.log_batch(self.id, params=new, tags=changed, synchronous=True)


def _name(key: str) -> str:
    """MLflow takes names that are also tidy relative paths."""
    parts = _NOT_IN_A_NAME.sub("_", key).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
