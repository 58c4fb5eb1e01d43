"""One rank's memory as a step goes by, and its peaks."""

from dataclasses import replace

from isotrain.context.cost import Memory


class Ledger:
    def __init__(self) -> None:
        self.now = Memory()
        self.peak = Memory()
        # Where the peak would be if a plugin held the gradients in a buffer of its own.
        self.peak_apart_from_gradients = Memory()
        self._most = self._most_apart = 0

    def look(
        self, activations: int = 0, logits: int = 0, buckets: int = 0, buffers: int = 0
    ) -> None:
        """Note a moment at which these bytes come on top of those held."""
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
