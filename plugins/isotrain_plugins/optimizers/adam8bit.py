"""8-bit AdamW whose blocks are those of the whole parameter, however the layout cuts it.

bitsandbytes' kernel updates the blocks that a rank holds whole. A block that is cut between ranks
is updated here in fp32, and quantised once the ranks have agreed on its scale.
"""

import math
from collections.abc import Sequence
from typing import Any

import bitsandbytes.functional as bnb
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from isotrain_plugins.optimizers.blocks import BLOCK, Blocks

MOMENTS = ("state1", "state2")

_SMALLEST = 4096  # elements; as in bitsandbytes, a smaller parameter keeps its state in fp32
_MOST_IN_A_CALL = 2**30  # elements; bitsandbytes counts them in 32 bits
_MOST_GATHERED = 2**16  # blocks that are copied side by side for one call


class _Part:
    """The state for this rank's elements of one parameter."""

    def __init__(self, shard: Any) -> None:
        self.shard, device = shard, shard.master.device
        self.is_quantised = math.prod(shard.local.shape) >= _SMALLEST
        kind = torch.uint8 if self.is_quantised else torch.float32
        self.moments = torch.zeros(2, shard.stop - shard.start, dtype=kind, device=device)
        blocks = Blocks.of(shard)
        index_type = torch.int32 if shard.stop - shard.start < 2**31 else torch.int64
        self.whole = blocks.whole.to(device) if isinstance(blocks.whole, Tensor) else blocks.whole
        self.rest = blocks.rest.to(device, index_type)
        self.cut_numbers, members = blocks.rest_numbers.unique(return_inverse=True)
        # For each element of `rest`, its block's place in `cut_numbers`.
        self.members = members.to(device, index_type)
        self.numbers = torch.cat([blocks.whole_numbers, self.cut_numbers])
        self.scales = torch.zeros(2, len(self.numbers), device=device)
        self.cut_scales = self.scales[:, len(blocks.whole_numbers) :]
        self.unrounded: Tensor | None = None  # the moments of `rest`, until the scales are agreed


class BlockwiseAdamW(torch.optim.Optimizer):
    def __init__(self, groups: Any, lr: float, betas: Sequence[float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self.steps = 0
        self.unused: Any = None  # the engine's `UnusedParameters`, set along with the shards
        self.parts: dict[str, _Part] = {}
        self._by_master: dict[Tensor, list[_Part]] = {}
        # The parts that have cut blocks, each with those blocks' indices among all ranks' cut ones.
        self._cut: list[tuple[_Part, Tensor]] = []

    def take_shards(self, shards: Sequence[Any], grid: Any) -> None:
        """Every rank must call this, once the engine has laid the weights out."""
        self._grid, self.parts = grid, {shard.local.name: _Part(shard) for shard in shards}
        for part in self.parts.values():
            self._by_master.setdefault(part.shard.master, []).append(part)
        levels = torch.stack([bnb.create_dynamic_map(signed) for signed in (True, False)])
        self._levels = levels.to(shards[0].master.device if shards else "cpu")
        cut_numbers = {
            name: part.cut_numbers.numpy()
            for name, part in self.parts.items()
            if part.is_quantised and len(part.rest)
        }
        # A rank that has no shards must still reduce the scales on the same device as the others.
        (self._on_gpu,) = grid.any(self._levels.is_cuda)
        by_rank, self._cut_count = grid.gather_objects(cut_numbers), 0
        for name in sorted({name for by_name in by_rank for name in by_name}):
            reported = [torch.tensor(by_name[name]) for by_name in by_rank if name in by_name]
            numbers = torch.cat(reported).unique()
            if name in cut_numbers:
                places = self._cut_count + torch.searchsorted(numbers, self.parts[name].cut_numbers)
                self._cut.append((self.parts[name], places.to(self._levels.device)))
            self._cut_count += len(numbers)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """ZeRO calls this once for each parameter group, so `finish_step` counts the step."""
        for group in self.param_groups:
            for master in group["params"]:
                if master.grad is not None:
                    for part in self._by_master.get(master, ()):
                        self._step_part(part, group)

    def _step_part(self, part: _Part, group: dict[str, Any]) -> None:
        name, master = part.shard.local.name, part.shard.master
        if name in self.unused.names:
            return
        group = group | {"step": self.steps + 1 - self.unused.missed_steps[name]}
        weights, gradients = map(part.shard.view_in, (master, master.grad))
        if part.is_quantised:
            self._step_whole_blocks(part, weights, gradients, group)
            self._step_cut_blocks(part, weights, gradients, group)
        else:
            self._step_floats(weights, gradients, part.moments, group)

    def _step_whole_blocks(
        self, part: _Part, weights: Tensor, gradients: Tensor, group: Any
    ) -> None:
        tensors = gradients, weights, *part.moments
        if isinstance(part.whole, slice):
            start, stop = part.whole.start, part.whole.stop
            for first in range(start, stop, _MOST_IN_A_CALL):
                span = slice(first, min(stop, first + _MOST_IN_A_CALL))
                blocks = slice((first - start) // BLOCK, math.ceil((span.stop - start) / BLOCK))
                self._call_kernel([t[span] for t in tensors], part.scales[:, blocks], group)
            return
        for first in range(0, len(part.whole), _MOST_GATHERED):
            starts = part.whole[first : first + _MOST_GATHERED]
            windows = [tensor.unfold(0, BLOCK, 1) for tensor in tensors]  # one at every position
            copies = [window[starts] for window in windows]
            scales = part.scales[:, first : first + len(starts)]
            self._call_kernel([copy.flatten() for copy in copies], scales, group)
            for window, copy in zip(windows[1:], copies[1:], strict=True):
                window[starts] = copy

    def _call_kernel(self, tensors: list[Tensor], scales: Tensor, group: Any) -> None:
        """`tensors` are the gradients, the weights and the two moments."""
        bnb.optimizer_update_8bit_blockwise(
            "adam",
            *tensors,
            *group["betas"],
            0.0,
            0.0,
            group["eps"],
            group["step"],
            group["lr"],
            *self._levels,
            *scales,
            group["weight_decay"],
        )

    def _step_cut_blocks(self, part: _Part, weights: Tensor, gradients: Tensor, group: Any) -> None:
        if len(part.rest):
            levels = self._levels.gather(1, part.moments[:, part.rest].long())
            part.unrounded = levels * part.cut_scales[:, part.members]
            cut_weights = weights[part.rest]
            self._step_floats(cut_weights, gradients[part.rest], part.unrounded, group)
            weights[part.rest] = cut_weights

    def _step_floats(self, weights: Tensor, gradients: Tensor, moments: Tensor, group: Any) -> None:
        (beta1, beta2), (mean, square), step = group["betas"], moments, group["step"]
        mean.mul_(beta1).add_(gradients, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradients, gradients, value=1 - beta2)
        root = (square.sqrt() / math.sqrt(1 - beta2**step)).add_(group["eps"])
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.addcdiv_(mean, root, value=-group["lr"] / (1 - beta1**step))

    def finish_step(self) -> None:
        """Every rank must call this after each update."""
        self.steps += 1
        if not self._cut_count:
            return
        largest = torch.zeros(2, self._cut_count, device="cuda" if self._on_gpu else "cpu")
        stepped = [(part, places) for part, places in self._cut if part.unrounded is not None]
        for part, places in stepped:
            assert part.unrounded is not None
            by_element = places[part.members].expand(2, -1)
            largest.scatter_reduce_(1, by_element, part.unrounded.abs(), "amax")
        group = None if self._on_gpu else self._grid.control_group
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        for part, places in stepped:
            part.cut_scales.copy_(largest[:, places])
            scales = part.cut_scales[:, part.members]
            assert part.unrounded is not None
            normalised, part.unrounded = torch.where(scales > 0, part.unrounded / scales, 0), None
            part.moments[:, part.rest] = torch.stack(list(map(_codes, normalised, self._levels)))

    def moments_of(self, shard: Any) -> dict[str, Tensor]:
        """Views of the stored moments, for any range of this rank's elements."""
        part = self.parts[shard.local.name]
        span = slice(shard.start - part.shard.start, shard.stop - part.shard.start)
        return dict(zip(MOMENTS, part.moments[:, span], strict=True))

    def gather_scales(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """On rank 0, every parameter's scales. Every rank must call this."""
        found: dict[str, Tensor] = {}
        for name, shape in shapes.items():
            if math.prod(shape) < _SMALLEST:
                continue
            scales = torch.zeros(2, math.ceil(math.prod(shape) / BLOCK))
            if part := self.parts.get(name):
                scales[:, part.numbers] = part.scales.cpu()
            dist.reduce(scales, 0, dist.ReduceOp.MAX, self._grid.control_group)
            if self._grid.rank == 0:
                found[name] = scales
        return found

    def quantise(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Quantise a whole parameter's fp32 moments, unless it is small. Also returns scales."""
        count = moments.shape[1]
        blocks = F.pad(moments, (0, -count % BLOCK)).view(2, -1, BLOCK)
        scales = blocks.abs().amax(2, keepdim=True)
        if count >= _SMALLEST:
            normalised = torch.where(scales > 0, blocks / scales, 0).flatten(1)[:, :count]
            moments = torch.stack(list(map(_codes, normalised, self._levels.cpu())))
        return moments, scales.squeeze(2)

    def load_scales(self, scales: dict[str, Tensor]) -> None:
        for name in scales.keys() & self.parts.keys():
            self.parts[name].scales.copy_(scales[name][:, self.parts[name].numbers])


def _codes(normalised: Tensor, levels: Tensor) -> Tensor:
    """Round as bitsandbytes does. A 1 added to each block keeps it from scaling them again."""
    rows = F.pad(normalised, (0, -len(normalised) % (BLOCK - 1))).view(-1, BLOCK - 1)
    codes, _ = bnb.quantize_blockwise(F.pad(rows, (0, 1), value=1.0), levels, blocksize=BLOCK)
    return codes.view(-1, BLOCK)[:, :-1].flatten()[: len(normalised)]
