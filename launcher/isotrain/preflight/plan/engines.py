"""What DeepSpeed holds and sends below ZeRO-3. benchmarks/plan_accuracy.py checks it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from isotrain.config.schema import Config
from isotrain.preflight.plan.trace import Weight
from isotrain.runtime.cost import Memory, Traffic

FP32, FP64, INT64 = 4, 8, 8
_SIZES = {"fp32": 4, "bf16": 2, "fp16": 2, "bfp16": 2}


class EngineFacts:
    """The layout and DeepSpeed's settings, as far as they decide memory and traffic."""

    def __init__(
        self, config: Config, settings: dict[str, Any], micro_batches: int, device: str
    ) -> None:
        self.zero, self.micro_batches = settings["zero_optimization"], micro_batches
        self.ranks = config.replicas
        # gloo's collectives work on copies, and its reduce-scatter is an all-reduce.
        self.gloo = device == "cpu"
        self.state_bytes = config.optimizer.state_bytes  # per element
        self.itemsize = _SIZES[config.train.precision]
        self.master_itemsize = FP32 if self.itemsize < FP32 else 0  # fp32 weights need no copy
        summed_in = settings.get("data_types", {}).get("grad_accum_dtype")
        self.sum_itemsize = _SIZES.get(summed_in, self.itemsize)
        self.wire_itemsize = _SIZES.get(settings.get("communication_data_type", ""), self.itemsize)
        # Whether gradients accumulate in fp32 until the reduction, as in accumulation.py.
        accumulates = config.parallel.pipeline > 1 or micro_batches > 2
        self.widens = accumulates and self.zero["stage"] < 2 and self.sum_itemsize < FP32

    def offloads(self, what: str) -> bool:
        return bool((self.zero.get(f"offload_{what}") or {}).get("device", "none") != "none")

    def setting(self, key: str, default: float) -> int:
        return int(float(self.zero.get(f"stage3_{key}", self.zero.get(key, default))))


class EngineModel:
    """Follows a rank's memory through a step. This class is the engine without ZeRO."""

    def __init__(self, facts: EngineFacts, weights: Sequence[Weight]) -> None:
        self.facts, self.weights = facts, weights
        self.now, self.peak = Memory(), Memory()
        # Where the peak would be if a plugin held the gradients in a buffer of its own.
        self.peak_apart_from_gradients = Memory()
        self._most = self._most_apart = 0
        self.trained = [weight for weight in weights if weight.trained]
        self.elements = sum(weight.elements for weight in self.trained)
        self.host_bytes = 0  # offloaded
        self._with_gradient: set[Weight] = set()
        self._widened = facts.widens
        self.start()

    def observe(
        self, activations: int = 0, logits: int = 0, buckets: int = 0, buffers: int = 0
    ) -> None:
        """Update the peaks for a moment at which these bytes are allocated on top of `now`."""
        now = self.now
        apart = now.activations + activations + now.logits + logits + now.buffers + buffers
        total = apart + now.weights + now.optimizer + now.gradients + now.buckets + buckets
        if total <= self._most and apart <= self._most_apart:
            return
        moment = replace(
            now,
            activations=now.activations + activations,
            logits=now.logits + logits,
            buckets=now.buckets + buckets,
            buffers=now.buffers + buffers,
        )
        if total > self._most:
            self._most, self.peak = total, moment
        if apart > self._most_apart:
            self._most_apart, self.peak_apart_from_gradients = apart, moment

    def start(self) -> None:
        facts = self.facts
        self.now.weights += sum(weight.bytes for weight in self.weights)
        self.now.optimizer += int(self.elements * (facts.master_itemsize + facts.state_bytes))

    def begin_pass(self, uses: Sequence[tuple[Weight, ...]]) -> None:
        """A micro-batch starts, whose modules will use these weights in turn."""

    def use(self, weights: tuple[Weight, ...]) -> None:
        """A module starts to compute."""

    def gradient(self, weight: Weight) -> None:
        widened = FP32 * weight.elements if self._widened else 0
        self.observe(buffers=weight.bytes + widened)
        self._hold(weight)

    def narrow(self) -> None:
        """Round the fp32 sums to the model's type, one after another."""
        if self._widened:
            held = [weight.bytes for weight in self._with_gradient]
            self.observe(buffers=max(held, default=0))
            self.now.gradients -= sum(held)
            self._widened = False

    def end_pass(self, last: bool) -> None:
        if not last:
            return
        self.narrow()
        for weight in self.trained:
            self._hold(weight)
        if self.facts.ranks > 1:
            self.observe(buckets=self._reduced_copy(self._largest_bucket()))

    def update(self) -> Memory:
        """The peak of the optimizer's step. It is called after the last pass."""
        in_fp32 = self.elements * self.facts.master_itemsize
        return replace(self.now, gradients=self.now.gradients + in_fp32)

    def traffic(self) -> dict[str, Traffic]:
        return {"gradients": self.ring(2 * self.elements * self.facts.wire_itemsize)}

    def ring(self, size: int) -> Traffic:
        return Traffic("data", size * (self.facts.ranks - 1) // self.facts.ranks)

    def keep_on_host(self, part: str, size: float) -> None:
        """On the CPU, offloading moves nothing."""
        if self.facts.gloo:
            setattr(self.now, part, getattr(self.now, part) + int(size))
        else:
            self.host_bytes += int(size)

    def _hold(self, weight: Weight) -> None:
        if weight not in self._with_gradient:
            self._with_gradient.add(weight)
            self.now.gradients += FP32 * weight.elements if self._widened else weight.bytes

    def _largest_bucket(self) -> int:
        """The most elements copied into a bucket. A bucket of one weight is reduced in place."""
        limit, bucket, largest = self.facts.setting("reduce_bucket_size", 5e8), [], 0
        for weight in self.trained:
            bucket.append(weight.elements)
            if len(bucket) > 1 or self.facts.wire_itemsize != self.facts.itemsize:
                largest = max(largest, sum(bucket))
            if sum(bucket) > limit:
                bucket = []
        return largest

    def _reduced_copy(self, elements: int) -> int:
        facts = self.facts
        converted = facts.wire_itemsize if facts.wire_itemsize != facts.itemsize else 0
        return elements * (facts.itemsize + converted)


class ShardedOptimizer(EngineModel):
    """ZeRO-1 and ZeRO-2: both all-reduce through a bucket, and keep what touches their shard."""

    def start(self) -> None:
        facts = self.facts
        self._every_pass = facts.zero["stage"] == 2 or bool(facts.zero.get("overlap_comm"))
        self._offloaded = facts.offloads("optimizer")
        self._bucket = facts.setting("reduce_bucket_size", 5e8)
        self._filled = self._oversize = self._received = self._accumulated = 0
        numbers = sorted({weight.group for weight in self.trained})
        self._groups = [[w for w in self.trained if w.group == number] for number in numbers]
        self._shards = [math.ceil(sum(w.elements for w in g) / facts.ranks) for g in self._groups]
        self.shard = sum(self._shards)
        self.now.weights += sum(weight.bytes for weight in self.weights)
        state = self.shard * (FP32 + facts.state_bytes)
        if not self._offloaded:
            self.now.optimizer += int(state)
            return
        largest = max(weight.bytes for weight in self.trained)
        self.keep_on_host("optimizer", state)
        # 16-bit gradients accumulate in the masters' gradients. fp32 needs a second buffer.
        second_buffer = facts.itemsize == FP32 and self._every_pass and facts.micro_batches > 1
        self.keep_on_host("gradients", self.shard * FP32 * (2 if second_buffer else 1))
        self.keep_on_host("buffers", self.shard * facts.itemsize + largest)
        self.now.buffers += largest

    def gradient(self, weight: Weight) -> None:
        copies = 2 if self.facts.zero.get("overlap_comm") else 1
        self.now.buckets = copies * self._bucket * self.facts.itemsize
        if self._every_pass:
            self.now.gradients += weight.bytes
            self._queue(weight)
        else:
            super().gradient(weight)

    def end_pass(self, last: bool) -> None:
        if last and not self._every_pass:
            self.narrow()
            for weight in itertools.chain(*self._groups):
                self._hold(weight)
                self._queue(weight)
        if last or self._every_pass:
            self._reduce()
            self.now.buckets = 0
            # The first pass's gradients stay, and later ones are added to them.
            self.now.gradients -= self._received if self._accumulated else 0
            self._accumulated, self._received = self._received, 0

    def update(self) -> Memory:
        facts, now = self.facts, self.now
        largest = max(self._shards)
        gathered = largest * facts.ranks * facts.itemsize if facts.gloo and facts.ranks > 1 else 0
        gathering = replace(now, gradients=now.gradients - self._accumulated)
        moments = [replace(gathering, buffers=now.buffers + gathered)]
        if not self._offloaded:
            piece = min(largest, max(weight.elements for weight in self.trained))
            flat = largest * (facts.itemsize + facts.master_itemsize)
            if facts.sum_itemsize != facts.itemsize:
                flat = 0  # Sums in a wider type are in one flat buffer already.
            moments.append(replace(now, buffers=now.buffers + piece * FP64))  # for the norm
            moments.append(replace(now, gradients=now.gradients + flat))
        return max(moments, key=lambda memory: memory.total)

    def traffic(self) -> dict[str, Traffic]:
        facts = self.facts
        reductions = facts.micro_batches if self._every_pass else 1
        return {
            "gradients": self.ring(2 * reductions * self.elements * facts.wire_itemsize),
            "weights": self.ring(self.elements * facts.itemsize),
        }

    def _queue(self, weight: Weight) -> None:
        if self._filled + weight.elements > self._bucket:
            self._reduce()
        self._filled += weight.elements
        self.observe()
        if weight.elements > self._bucket:
            self._oversize = weight.bytes  # It is reduced in place when the next gradient comes.
        else:
            self.now.gradients -= weight.bytes

    def _reduce(self) -> None:
        if not self._filled:
            return
        if self.facts.ranks > 1 and not self._oversize:
            self.observe(buckets=self._reduced_copy(self._filled))
        if self._offloaded:
            piece = min(self._filled, self.shard, max(weight.elements for weight in self.trained))
            self.observe(buffers=piece * FP64)  # for the norm
        elif not self._received:
            self._received = self._own_gradient_bytes()
            self.now.gradients += self._received
            self.observe()
        self.now.gradients -= self._oversize
        self._filled = self._oversize = 0

    def _own_gradient_bytes(self) -> int:
        """A rank keeps the whole gradient of each parameter that reaches into its shard."""
        facts = self.facts
        if facts.sum_itemsize != facts.itemsize:
            return self.shard * facts.sum_itemsize
        kept = [0] * facts.ranks
        for group, size in zip(self._groups, self._shards, strict=True):
            start = 0
            for weight in group:
                for rank in range(start // size, (start + weight.elements - 1) // size + 1):
                    kept[rank] += weight.bytes
                start += weight.elements
        return max(kept)


class MasterGradients(EngineModel):
    """DeepSpeed's bf16 optimizer, which serves pipelines and ZeRO-1 with sums in fp32."""

    def start(self) -> None:
        facts = self.facts
        self.shard = math.ceil(self.elements / facts.ranks)
        self.now.weights += sum(weight.bytes for weight in self.weights)
        self.now.optimizer += int(self.shard * (FP32 + facts.state_bytes))
        self.now.gradients += self.elements * facts.sum_itemsize
        for weight in self.trained:
            self._hold(weight)  # they are zeroed, and never freed

    def update(self) -> Memory:
        facts, now = self.facts, self.now
        in_fp32 = self.shard * FP32 if facts.sum_itemsize < FP32 else 0
        gathered = self.elements * facts.itemsize if facts.gloo and facts.ranks > 1 else 0
        return replace(now, buffers=now.buffers + max(in_fp32, gathered))

    def traffic(self) -> dict[str, Traffic]:
        return {**super().traffic(), "weights": self.ring(self.elements * self.facts.itemsize)}
