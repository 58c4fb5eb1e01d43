"""Puts a checkpoint into an engine of any layout."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from isotrain.checkpoint import catalog
from isotrain.checkpoint.optimizer_state import MasterState, converts_state, write_state
from isotrain.checkpoint.reader import CheckpointReader, load_buffers
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.context.trained import STATE_PREFIX
from isotrain.engine.state import EngineState
from isotrain.errors import UserError
from isotrain.grid import Grid
from isotrain.models.local import LocalParameter, Shard


class Restorer:
    """Every rank makes one and calls the same methods, since rank 0 may have to read for all."""

    def __init__(self, folder: Path, name: str, grid: Grid, shared_disk: bool) -> None:
        self._grid, self._shared_disk = grid, shared_disk
        small_parts: list[Any] = [None]
        if shared_disk or grid.rank == 0:
            checkpoint = catalog.read_checkpoint(folder / catalog.CHECKPOINTS / name)
            self._reader = CheckpointReader(checkpoint)
            small_parts = [
                (checkpoint.manifest, self._reader.plugin_states(), self._reader.buffers())
            ]
        if grid.rank == 0:
            catalog.set_aside_after(folder, checkpoint)
        if not shared_disk:
            dist.broadcast_object_list(small_parts, 0, group=grid.control_group)
        self.manifest, self._plugin_states, self._buffers = small_parts[0]

    def restore_plugins(self, run: Run, plugins: Plugins) -> None:
        for name in plugins.implementers("load_state"):
            if name in self._plugin_states:
                plugins.call(name, "load_state", state=self._plugin_states[name], run=run)

    @torch.no_grad()
    def restore_engine(
        self, run: Run, local_parameters: Sequence[LocalParameter], state: EngineState
    ) -> None:
        self._check_parameters(local_parameters)
        optimizer = self.manifest["optimizer"]
        # An optimizer that converts its state has no room on the device for the stored form.
        device = "cpu" if converts_state(state.optimizer) else None
        held = {
            master: {
                key: torch.zeros_like(master, device=device) for key in optimizer["per_element"]
            }
            for master in state.masters
        }
        shards = defaultdict(list)
        for shard in state.shards:
            shards[shard.local.name].append(shard)
        kept = {
            STATE_PREFIX + key: run.trained.state(key)
            for key in self.manifest.get("parameter_state", ())
        }
        for name in self.manifest["parameters"]:
            run.phase(f"restoring {name}")
            for key in (None, *optimizer["per_element"]):
                for shard, values in self._read(name, key, shards[name]):
                    target = shard.master if key is None else held[shard.master][key]
                    shard.view_in(target).copy_(values)
            for key, by_master in kept.items():
                for shard, values in self._read(name, key, shards[name]):
                    shard.view_in(by_master[shard.master]).copy_(values)
        while held:
            master, per_element = held.popitem()
            write_state(state.optimizer, master, MasterState(per_element, optimizer["counters"]))
        state.refresh_model()
        load_buffers(run.model, self._buffers)
        for key, value in self.manifest["loss_scaler"].items():
            setattr(state.loss_scaler, key, value)

    def _read(
        self, name: str, key: str | None, shards: list[Shard]
    ) -> list[tuple[Shard, torch.Tensor]]:
        if self._shared_disk:
            return [(s, self._reader.part(name, key, s.local.cut, s.start, s.stop)) for s in shards]
        if self._grid.rank == 0:
            whole = self._reader.whole(name, key).contiguous()
        else:
            whole = torch.empty(self.manifest["parameters"][name]["shape"])
        dist.broadcast(whole, 0, group=self._grid.control_group)
        return [(s, s.local.part_of(whole).reshape(-1)[s.start : s.stop]) for s in shards]

    def _check_parameters(self, local_parameters: Sequence[LocalParameter]) -> None:
        stored = self.manifest["parameters"]
        for local in local_parameters:
            shape = tuple(stored[local.name]["shape"]) if local.name in stored else None
            if shape != (local.shape if local.parameter.requires_grad else None):
                raise UserError(
                    f"The model no longer trains {local.name} as the checkpoint did, so a plugin "
                    "or the model's code has changed. Undo that, or use a new run.dir."
                )
