"""Puts a checkpoint into an engine of any layout."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from isotrain.distributed.deepspeed.state import EngineState
from isotrain.model.parameter_shard import LocalParameter, Shard
from isotrain.model.towers import in_tower
from isotrain.runtime.run import Run
from isotrain.runtime.trained_weights import STATE_PREFIX
from isotrain.support.errors import UserError
from isotrain.training.checkpoint import catalog
from isotrain.training.checkpoint.optimizer_state import write_state
from isotrain.training.checkpoint.reader import CheckpointReader, load_buffers

_MOMENTS_IN_FP32 = ["exp_avg", "exp_avg_sq"]  # Format 1 may store 8-bit Adam's state unquantised.


class Restorer:
    """Every rank calls the same methods, since without a shared disk rank 0 reads for all."""

    def __init__(self, run: Run, name: str, shared_disk: bool) -> None:
        self._run, self._shared_disk = run, shared_disk
        small_parts: list[Any] = [None] * 5
        if shared_disk or run.rank == 0:
            checkpoint = catalog.read_checkpoint(run.dir / catalog.CHECKPOINTS / name)
            self._reader = reader = CheckpointReader(checkpoint)
            small_parts = [
                checkpoint.manifest,
                reader.plugin_states(),
                reader.objective_state(),
                reader.buffers(),
                reader.scales(),
            ]
        if run.rank == 0:
            catalog.set_aside_after(run.dir, checkpoint)
        if not shared_disk:
            dist.broadcast_object_list(small_parts, 0, group=run.grid.control_group)
        self.manifest, self.plugin_states, self.objective_state, *rest = small_parts
        self._buffers, self._scales = rest

    def forget_changed_rows(self, identity: dict[str, str]) -> None:
        """A migration may change a run's rows, which voids what was stored by row or by shard."""
        changed = [
            name for name, digest in self.manifest["identity"].items() if digest != identity[name]
        ]
        if any(name.endswith("data") for name in changed):
            self.objective_state = {}
        if "training data" in changed and (cursors := self.manifest.get("stream")):
            self.manifest["stream"] = [[row, epoch + 1] for row, epoch, *_ in cursors]

    @torch.no_grad()
    def restore(self, local_parameters: Sequence[LocalParameter], state: EngineState) -> None:
        self._check_parameters(local_parameters)
        run, optimizer = self._run, self.manifest["optimizer"]
        # For each key in the files, and each master, this is the tensor that takes the values.
        targets: dict[str | None, dict[Any, Any]] = {None: {m: m for m in state.masters}}
        by_master_keys = [] if state.by_parameter else optimizer["per_element"]
        for key in by_master_keys:
            targets[key] = {m: torch.zeros_like(m) for m in state.masters}
        for key in self.manifest.get("parameter_state", ()):
            targets[STATE_PREFIX + key] = run.trained.state(key)
        shards = defaultdict(list)
        for shard in state.shards:
            shards[shard.local.name].append(shard)
        for name in self.manifest["parameters"]:
            run.phase(f"restoring {name}")
            for key, by_master in targets.items():
                for shard, values in self._read(name, key, shards[name]):
                    shard.view_in(by_master[shard.master]).copy_(values)
            if state.by_parameter:
                self._restore_quantised(name, shards[name], state.optimizer)
        if state.by_parameter:
            counted = optimizer.get("counters", {}).get("step", {})
            state.optimizer.steps = optimizer.get("steps", counted.get("value", 0))
            state.optimizer.load_scales(self._scales)
        else:
            for master in reversed(state.masters):
                moments = {key: targets[key].pop(master) for key in by_master_keys}
                write_state(state.optimizer, master, moments, optimizer["counters"])
        state.refresh_model()
        load_buffers(run.model, self._buffers)
        for key, value in self.manifest["loss_scaler"].items():
            setattr(state.loss_scaler, key, value)

    def _restore_quantised(self, name: str, shards: list[Shard], optimizer: Any) -> None:
        keys = self.manifest["optimizer"]["per_element"]
        if keys == _MOMENTS_IN_FP32:
            moments = torch.stack([self._whole(name, key).flatten() for key in keys])
            moments, self._scales[name] = optimizer.quantise(moments)
            shape = self.manifest["parameters"][name]["shape"]
            for shard in shards:
                for held, whole in zip(optimizer.moments_of(shard).values(), moments, strict=True):
                    held.copy_(_part(shard, whole.view(shape)))
            return
        for key in keys:
            for shard, values in self._read(name, key, shards):
                optimizer.moments_of(shard)[key].copy_(values)

    def _read(
        self, name: str, key: str | None, shards: list[Shard]
    ) -> list[tuple[Shard, torch.Tensor]]:
        if self._shared_disk:
            return [(s, self._reader.part(name, key, s.local.cut, s.start, s.stop)) for s in shards]
        whole = self._whole(name, key)
        return [(shard, _part(shard, whole)) for shard in shards]

    def _whole(self, name: str, key: str | None) -> torch.Tensor:
        if self._shared_disk:
            return self._reader.whole(name, key)
        if self._run.rank == 0:
            whole = self._reader.whole(name, key).float().contiguous()
        else:
            whole = torch.empty(self.manifest["parameters"][name]["shape"])
        dist.broadcast(whole, 0, group=self._run.grid.control_group)
        return whole

    def _check_parameters(self, local_parameters: Sequence[LocalParameter]) -> None:
        stored = self.manifest["parameters"]
        # Format 1 may hold a tower, which got no gradient and is now frozen.
        modules = self._run.model.modules() if self.manifest["format_version"] == 1 else ()
        towers = {p for module in filter(in_tower, modules) for p in module.parameters(False)}
        for local in local_parameters:
            if local.parameter in towers and not local.parameter.requires_grad:
                continue
            stored_shape = tuple(stored[local.name]["shape"]) if local.name in stored else None
            trained_shape = local.shape if local.parameter.requires_grad else None
            if stored_shape != trained_shape:
                raise UserError(
                    f"The model no longer trains {local.name} as the checkpoint did, so a plugin "
                    "or the model's code has changed. Undo that, or use a new run.dir."
                )


def _part(shard: Shard, whole: torch.Tensor) -> torch.Tensor:
    return shard.local.part_of(whole).reshape(-1)[shard.start : shard.stop]
