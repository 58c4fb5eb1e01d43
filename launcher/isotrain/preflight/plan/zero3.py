"""What DeepSpeed holds and sends at ZeRO-3, where it gathers weights ahead of their use."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from isotrain.preflight.plan.engines import FP32, FP64, EngineModel
from isotrain.preflight.plan.trace import Weight
from isotrain.runtime.cost import Memory, Traffic

_GLOO_THREADS = 2


@dataclass
class _Gather:
    """Several weights arrive in one buffer, which lives until the last of them is first used."""

    bytes: int
    waiting: int
    unpacked: bool = False


class ShardedWeights(EngineModel):
    def start(self) -> None:
        facts, now = self.facts, self.now
        self._bucket = facts.setting("reduce_bucket_size", 5e8)
        self._prefetch = facts.setting("prefetch_bucket_size", 5e7)
        self._most_live = facts.setting("max_live_parameters", 1e9)
        self._reuse_distance = facts.setting("max_reuse_distance", 1e9)
        small = facts.setting("param_persistence_threshold", 1e5)
        self._persistent = {weight for weight in self.weights if weight.elements <= small}
        self._queued: list[Weight] = []
        self._copying: list[list[Weight]] = []
        self._filled = self._gathered_bytes = 0

        self.shard = sum(math.ceil(weight.elements / facts.ranks) for weight in self.trained)
        shards = sum(math.ceil(weight.bytes / facts.ranks) for weight in self.weights)
        gradients, state = self.shard * facts.sum_itemsize, self.shard * facts.state_bytes
        if facts.offloads("param"):
            self.keep_on_host("weights", shards)
        else:
            now.weights += shards
        if facts.offloads("optimizer"):
            self.keep_on_host("optimizer", self.shard * FP32 + state)
            self.keep_on_host("gradients", self.shard * FP32 + gradients)
        else:
            now.optimizer += int(state) + self.shard * facts.master_itemsize
            now.gradients += gradients
        now.buckets += self._bucket * facts.wire_itemsize
        now.weights += self._copy_bytes(self._persistent)

    def begin_pass(self, uses: Sequence[tuple[Weight, ...]]) -> None:
        self._uses, self._position, self._ahead = uses, -1, 0
        self._present: dict[Weight, _Gather | None] = {}
        self._live = self._gathered_bytes = 0
        sizes = (sum(weight.elements for weight in weights) for weights in uses)
        self._passed = [0, *itertools.accumulate(sizes)]
        self._next_use: list[dict[Weight, int | None]] = []
        upcoming: dict[Weight, int] = {}
        for position in reversed(range(len(uses))):
            self._next_use.append({weight: upcoming.get(weight) for weight in uses[position]})
            upcoming.update(dict.fromkeys(uses[position], position))
        self._next_use.reverse()

    def use(self, weights: tuple[Weight, ...]) -> None:
        self._release()
        self._position += 1
        self._gather([weight for weight in weights if self._is_absent(weight)])
        self._finish_copies(lambda gathered: not set(weights).isdisjoint(gathered))
        for weight in weights:
            self._unpack(weight)
        self._ahead = max(self._ahead, self._position + 1)
        # DeepSpeed also prefetches at modules without weights, which are about half of all.
        for _ in range(2):
            self._gather(self._next_to_prefetch())

    def gradient(self, weight: Weight) -> None:
        self.now.gradients += weight.bytes
        if self._filled + weight.elements > self._bucket:
            self._reduce()
        self._queued.append(weight)
        self._filled += weight.elements
        self.observe()
        if weight.elements <= self._bucket:
            self.now.gradients -= weight.bytes

    def end_pass(self, last: bool) -> None:
        self._finish_copies(lambda gathered: True)
        self._reduce()
        for weight in list(self._present):
            self._unpack(weight)
            self._drop(weight)

    def update(self) -> Memory:
        facts, now = self.facts, self.now
        if facts.offloads("optimizer"):
            return replace(now)
        largest = math.ceil(max(weight.elements for weight in self.trained) / facts.ranks)
        group = min(self.shard, facts.setting("sub_group_size", 1e9) + largest)
        flat = group * (facts.sum_itemsize + (FP32 if facts.sum_itemsize < FP32 else 0))
        moments = (
            replace(now, buffers=now.buffers + largest * FP64),  # for the norm
            replace(now, gradients=now.gradients + flat),
        )
        return max(moments, key=lambda memory: memory.total)

    def traffic(self) -> dict[str, Traffic]:
        facts = self.facts
        reduced = self.elements * facts.wire_itemsize * (2 if facts.gloo else 1)
        persistent = sum(weight.bytes for weight in self._persistent)
        return {
            "gradients": self.ring(facts.micro_batches * reduced),
            "weights": self.ring(facts.micro_batches * self._gathered_bytes + persistent),
        }

    def _is_absent(self, weight: Weight) -> bool:
        return weight not in self._present and weight not in self._persistent

    def _copy_bytes(self, weights: Sequence[Weight] | set[Weight]) -> int:
        """A lone rank computes on its shard itself, unless that is offloaded."""
        copied = self.facts.ranks > 1 or (self.facts.offloads("param") and not self.facts.gloo)
        return sum(weight.bytes for weight in weights) if copied else 0

    def _next_to_prefetch(self) -> list[Weight]:
        room = min(self._most_live - self._live, self._prefetch)
        chosen: dict[Weight, None] = {}
        while self._ahead < len(self._uses) and room > 0:
            for weight in self._uses[self._ahead]:
                if self._is_absent(weight) and weight not in chosen:
                    chosen[weight] = None
                    room -= weight.elements
            self._ahead += 1
        return list(chosen)

    def _gather(self, weights: list[Weight]) -> None:
        if not weights:
            return
        size = self._copy_bytes(weights)
        shared = _Gather(size, len(weights)) if len(weights) > 1 else None
        self._present.update(dict.fromkeys(weights, shared))
        self._live += sum(weight.elements for weight in weights)
        self._gathered_bytes += size
        self.now.buffers += size
        if self.facts.gloo:
            # gloo's threads gather into copies, which may live until the weights are needed.
            self._finish_copies(lambda gathered: gathered in self._copying[: 1 - _GLOO_THREADS])
            self._copying.append(weights)
            self.now.buffers += size
        self.observe()

    def _finish_copies(self, is_done: Callable[[list[Weight]], bool]) -> None:
        for gathered in list(filter(is_done, self._copying)):
            self._copying.remove(gathered)
            self.now.buffers -= self._copy_bytes(gathered)

    def _unpack(self, weight: Weight) -> None:
        gather = self._present.get(weight)
        if gather is None:
            return
        if not gather.unpacked:
            gather.unpacked = True
            self.now.buffers += gather.bytes
            self.observe()
        self._present[weight] = None
        gather.waiting -= 1
        if not gather.waiting:
            self.now.buffers -= gather.bytes

    def _release(self) -> None:
        """Free the previous module's weights, unless they are needed again soon."""
        position = self._position
        if position < 0:
            return
        for weight, again in self._next_use[position].items():
            near = again is not None and (
                again < self._ahead
                or self._passed[again] - self._passed[position + 1] < self._reuse_distance
            )
            if weight in self._present and not near:
                self._drop(weight)

    def _drop(self, weight: Weight) -> None:
        del self._present[weight]
        self._live -= weight.elements
        self.now.buffers -= self._copy_bytes([weight])

    def _reduce(self) -> None:
        facts = self.facts
        size = self._filled * facts.wire_itemsize
        reordered = size if len(self._queued) > 1 else 0
        shard_bytes = self._filled // facts.ranks * facts.sum_itemsize
        converted = shard_bytes if facts.sum_itemsize != facts.wire_itemsize else 0
        self.observe(buckets=reordered + (size if facts.gloo else 0) + converted)
        self.now.gradients -= sum(w.bytes for w in self._queued if w.elements > self._bucket)
        self._queued, self._filled = [], 0
