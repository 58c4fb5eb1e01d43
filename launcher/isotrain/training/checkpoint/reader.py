"""Reads any part of any parameter from a checkpoint, whatever layout wrote it."""

import math
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from isotrain.model.parameter_shard import Cut
from isotrain.runtime.run import Run
from isotrain.training.checkpoint.catalog import Checkpoint
from isotrain.training.checkpoint.plugin_state import decode
from isotrain.training.checkpoint.snapshot import file_of, state_key


class CheckpointReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path, self._manifest = checkpoint.path, checkpoint.manifest
        self.parameters: dict[str, Any] = checkpoint.manifest["parameters"]
        self.state_keys: list[str] = checkpoint.manifest.get("parameter_state", [])  # of plugins
        self._files: dict[str, Any] = {}
        self._by_initial_name = {
            entry["initial_name"]: name for name, entry in self.parameters.items()
        }

    def trained(self, initial_name: str) -> torch.Tensor | None:
        """The weights of a parameter of the untransformed model; None if it was frozen."""
        name = self._by_initial_name.get(initial_name)
        return None if name is None else self.whole(name)

    def whole(self, name: str, key: str | None = None) -> torch.Tensor:
        """A parameter's weights, or the optimizer's `key` for it."""
        shape = self.parameters[name]["shape"]
        cuts = {tuple(piece["cut"] or ()) for piece in self.parameters[name]["pieces"]}
        if cuts == {()}:
            return self._range(name, key, None, 0, math.prod(shape)).view(shape)
        whole = torch.empty(shape)
        for cut in cuts:
            part = Cut(*cut).of(whole)
            part.copy_(self._range(name, key, list(cut), 0, part.numel()).view_as(part))
        return whole

    def part(
        self, name: str, key: str | None, cut: Cut | None, start: int, stop: int
    ) -> torch.Tensor:
        """Elements [start, stop) of a flattened slice, reading no more files than it takes."""
        wanted = [cut.dim, cut.start, cut.stop] if cut else None
        if any(piece["cut"] == wanted for piece in self.parameters[name]["pieces"]):
            return self._range(name, key, wanted, start, stop)
        whole = self.whole(name, key)
        return (cut.of(whole) if cut else whole).reshape(-1)[start:stop]

    def plugin_states(self) -> dict[str, Any]:
        return decode(self._manifest["plugins"], self._shared_tensor)

    def objective_state(self) -> dict[str, torch.Tensor]:
        stored = decode(self._manifest.get("reference", {}), self._shared_tensor)
        # They are cloned, since an extended run writes more rows into them.
        return {key: table.clone() for key, table in stored.items()}

    def scales(self) -> dict[str, torch.Tensor]:
        """The block scales of an optimizer whose state is quantised."""
        return decode(self._manifest.get("scales", {}), self._shared_tensor)

    def buffers(self) -> dict[str, torch.Tensor]:
        return decode(self._manifest["buffers"], self._shared_tensor)

    def _range(
        self, name: str, key: str | None, cut: list[int] | None, start: int, stop: int
    ) -> torch.Tensor:
        found = []
        for piece in sorted(self.parameters[name]["pieces"], key=lambda piece: piece["start"]):
            low, high = max(start, piece["start"]), min(stop, piece["stop"])
            if piece["cut"] == cut and low < high:
                stored = self._file(piece["file"]).get_tensor(state_key(name, key)).view(-1)
                found.append(stored[low - piece["start"] : high - piece["start"]])
        return found[0] if len(found) == 1 else torch.cat(found)

    def _shared_tensor(self, key: str) -> torch.Tensor:
        return self._file(file_of(0)).get_tensor(key)

    def _file(self, name: str) -> Any:
        if name not in self._files:
            self._files[name] = safe_open(self._path / name, framework="pt", backend="pread")
        return self._files[name]


def load_plugin_states(run: Run, stored: dict[str, Any]) -> None:
    for name in run.plugins.implementers("load_state"):
        if name in stored:
            run.plugins.call(name, "load_state", state=stored[name], run=run)


@torch.no_grad()
def load_buffers(model: nn.Module, stored: dict[str, torch.Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(stored[name])
