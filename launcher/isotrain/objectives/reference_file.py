"""Keeps the reference's scores from before the first checkpoint, so that a stop loses none."""

import time

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from isotrain.config.convert import chosen_meaning
from isotrain.runtime.run import Run
from isotrain.runtime.runs.folder import REFERENCE
from isotrain.support.digests import digest_of


class ReferenceFile:
    """Every rank makes one, and rank 0 reads and writes."""

    def __init__(self, run: Run, identity: dict[str, str]) -> None:
        self._run, self._path, self._saved_at = run, run.dir / REFERENCE, time.monotonic()
        # A run that has taken no step may change its meaning, and the scores are then another's.
        self._metadata = {"made_from": digest_of([identity, chosen_meaning(run.config)])}

    def load(self) -> None:
        """Fill in the scores that `run.reference` lacks. Every rank must call this."""
        run, tables = self._run, {}
        if run.rank == 0 and self._path.is_file():
            with safe_open(self._path, "pt") as file:
                if file.metadata() == self._metadata:
                    tables = {key: file.get_tensor(key) for key in file.offset_keys()}
        for key, saved in run.grid.gather_objects(tables)[0].items():
            own = run.reference.get(key, saved)
            run.reference[key] = torch.where(own.isnan(), saved, own)

    def save(self, only_if_due: bool = False) -> None:
        minutes = self._run.config.checkpoint.minutes
        due = minutes and time.monotonic() - self._saved_at > 60 * minutes
        if self._run.rank == 0 and (due or not only_if_due):
            partial = self._path.with_suffix(".partial")
            save_file(self._run.reference, partial, self._metadata)
            partial.replace(self._path)
            self._saved_at = time.monotonic()
