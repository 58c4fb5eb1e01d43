"""What the plain loop ends with, which reads like a checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch

from isotrain.checkpoint.reader import CheckpointReader
from isotrain.checkpoint.snapshot import state_key
from isotrain.context.trained import STATE_PREFIX


@dataclass(frozen=True)
class PlainResult:
    metrics: list[dict[str, Any]]
    parameters: dict[str, Any]  # the trained ones, each with its `shape` and `initial_name`
    tensors: dict[str, torch.Tensor]  # their values and the plugins' state for them, at the end
    state_keys: list[str]
    moves: dict[str, float]  # the root mean square of each one's change
    on_threshold: dict[str, torch.Tensor]  # marks the weights that rounding could send either way
    saved: dict[str, Any]  # what each plugin's `save_state` returned
    stored_buffers: dict[str, torch.Tensor]

    def whole(self, name: str, key: str | None = None) -> torch.Tensor:
        return self.tensors[state_key(name, key)].clone()

    def trained(self, initial_name: str) -> torch.Tensor | None:
        names = (n for n, entry in self.parameters.items() if entry["initial_name"] == initial_name)
        return next(map(self.whole, names), None)

    def plugin_states(self) -> dict[str, Any]:
        return self.saved

    def buffers(self) -> dict[str, torch.Tensor]:
        return self.stored_buffers

    def side_with(self, run: CheckpointReader) -> int:
        """Take the run's values for the weights on a threshold. Returns how many had parted."""
        parted = 0
        shared = [STATE_PREFIX + key for key in self.state_keys if key in run.state_keys]
        for name, marks in self.on_threshold.items():
            if run.parameters.get(name, {}).get("shape") != self.parameters[name]["shape"]:
                continue
            apart = marks & ((run.whole(name) - self.whole(name)).abs() > self.moves[name] / 100)
            parted += int(apart.sum())
            for key in (None, *shared):
                self.tensors[state_key(name, key)][apart] = run.whole(name, key)[apart]
        return parted
