"""What `run.trained` is: the trained parameters by name, however the layout divides them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist

from isotrain.model.parameter_shard import Shard
from isotrain.runtime.owners import Owners

STATE_PREFIX = "state/"  # keeps a plugin's keys in a checkpoint apart from the optimizer's


class Shards(Protocol):
    """A rank's part of the trained weights."""

    shards: list[Shard]
    optimizer: Any

    def shards_to_save(self) -> Iterable[Shard]:
        """Over all ranks, these cover each trained element once."""

    def refresh_model(self) -> None:
        """Copy the fp32 master weights into the weights that the model computes with."""


class TrainedWeights:
    """Reads and changes the fp32 weights that the optimizer updates, during training."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], held: Shards, device: torch.device
    ) -> None:
        self.shapes = dict(shapes)  # The same on every rank, and in the model's order.
        self._held, self._device = held, device
        self._local = {shard.local.name: shard for shard in held.shards}
        self._counted = {shard.local.name: shard for shard in held.shards_to_save()}
        self._states: dict[str, dict[torch.Tensor, torch.Tensor]] = {}
        self._owners: dict[str, Owners] = {}
        self._assigned: bool | None = None  # Whether a weight was changed; None outside `updating`.
        self._unused: Collection[str] = ()  # The parameters that got no gradient in the step.

    def shards(self, key: str | None = None) -> dict[str, torch.Tensor]:
        """This rank's elements of each parameter, flattened, for reading.

        With a `key`, they are a plugin's state for those elements, which it changes in place.
        The state starts at zero, and checkpoints carry it to any other layout.
        """
        if key is None:
            return {name: shard.view_in(shard.master) for name, shard in self._local.items()}
        state = self.state(key)
        return {name: shard.view_in(state[shard.master]) for name, shard in self._local.items()}

    def whole(self, name: str, key: str | None = None) -> torch.Tensor:
        """A copy of a whole parameter, or of a plugin's or the optimizer's state for it.

        Every rank must call this, for the same names in the same order.
        """
        whole = torch.zeros(_shape(self.shapes, name), device=self._device)
        if shard := self._counted.get(name):
            part = shard.local.part_of(whole)
            flat = whole.new_zeros(part.numel())
            flat[shard.start : shard.stop] = shard.view_in(self._master_or_state(shard.master, key))
            part.copy_(flat.view_as(part))
        if dist.get_world_size() > 1:
            dist.all_reduce(whole)  # Each element is zero on all ranks but one, so this is exact.
        return whole

    def assign(self, name: str, whole: torch.Tensor) -> None:
        """Replace a parameter's value, in `after_update`. Every rank must give the same one."""
        if self._assigned is None:
            raise RuntimeError("run.trained.assign works only in after_update")
        if tuple(whole.shape) != (shape := _shape(self.shapes, name)):
            raise ValueError(f"{name} has the shape {shape}, not {tuple(whole.shape)}")
        if shard := self._local.get(name):
            part = shard.local.part_of(whole.detach()).reshape(-1)
            shard.view_in(shard.master).copy_(part[shard.start : shard.stop])
        self._assigned = True

    def add_whole(
        self,
        names: Collection[str],
        key: str,
        function: Callable[[torch.Tensor], torch.Tensor],
        scales: Mapping[str, float] | None = None,
    ) -> None:
        """In `after_update`, add to each parameter the function of its whole state under `key`.

        Each parameter is computed on one rank. Every rank must call this, with the same names in
        each step, but may leave out other pipeline stages' parameters. A parameter that got no
        gradient has a state of zero. `scales` has factors on the results, by name.
        """
        if self._assigned is None:
            raise RuntimeError("run.trained.add_whole works only in after_update")
        if key not in self._owners:
            shards = [shard for name, shard in self._local.items() if name in names]
            self._owners[key] = Owners(shards, self.shapes, self._device)

        def state_of(shard: Shard) -> torch.Tensor:
            state = shard.view_in(self._master_or_state(shard.master, key))
            return torch.zeros_like(state) if shard.local.name in self._unused else state

        self._owners[key].add(state_of, function, scales or {})
        self._assigned = True

    @contextmanager
    def updating(self, unused: Collection[str] = ()) -> Iterator[None]:
        """Allow `assign`, and afterwards bring the model up to date with what it did."""
        self._assigned, self._unused = False, unused
        yield
        if self._assigned:
            self._held.refresh_model()
        self._assigned = None

    @property
    def keys(self) -> list[str]:
        return sorted(self._states)

    def state(self, key: str) -> dict[torch.Tensor, torch.Tensor]:
        """A plugin's state under this key, as one tensor of the same size for each master."""
        if key not in self._states:
            masters = {shard.master for shard in self._local.values()}
            self._states[key] = {master: torch.zeros_like(master) for master in masters}
        return self._states[key]

    def _master_or_state(self, master: torch.Tensor, key: str | None) -> torch.Tensor:
        if key is None:
            return master
        if key in self._states:
            return self._states[key][master]
        moment: torch.Tensor | None = self._held.optimizer.state.get(master, {}).get(key)
        if moment is None:
            raise KeyError(f"neither a plugin nor the optimizer keeps {key!r} for the parameters")
        return moment


class StoredWeights:
    """Reads the weights from the checkpoint, where a finished run is exported or used."""

    def __init__(self, reader: Any) -> None:
        self.shapes = {name: tuple(entry["shape"]) for name, entry in reader.parameters.items()}
        self.keys, self._reader = reader.state_keys, reader

    def whole(self, name: str, key: str | None = None) -> torch.Tensor:
        _shape(self.shapes, name)
        stored = f"{STATE_PREFIX}{key}" if key in self.keys else key
        return self._reader.whole(name, stored)


def _shape(shapes: Mapping[str, tuple[int, ...]], name: str) -> tuple[int, ...]:
    if name not in shapes:
        raise KeyError(f"{name} is not trained; run.initial_value reads a frozen parameter")
    return shapes[name]
