"""What a plugin's own linear layer is told when `parallel.tensor` splits it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from isotrain.distributed.splits.collectives import RankGroup


@dataclass(frozen=True)
class LayerShare:
    """This rank computes with features [start, stop) of the layer's outputs or of its inputs.

    A layer that has `in_features`, `out_features` and `take_share(share)` is given one before the
    weights are read. Its parameters `weight`, as [outputs, inputs], and `bias` are cut for it.
    """

    of: Literal["outputs", "inputs"]
    start: int
    stop: int
    peers: RankGroup

    def largest(self, own: Tensor) -> Tensor:
        """Each element's maximum over the ranks that share the layer. All of them must call it."""
        return self.peers.max(own).maximum(own)  # a collective may lose a NaN

    def bias(self, bias: Tensor | None) -> Tensor | None:
        """The bias for this rank to add. Of terms that are summed, the first alone carries it."""
        if bias is None or self.of == "outputs" or self.peers.rank == 0:
            return bias
        return bias * 0  # so that every rank has a gradient to add up
