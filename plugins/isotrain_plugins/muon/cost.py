"""What Muon's whole matrices add to a plan."""

from typing import Any

from isotrain import RankCost, Run, Traffic, transformer_layers
from isotrain_plugins.muon.matrices import hidden_matrices

_FP32 = 4
_COPIES = 5  # of a matrix on its owner: received, whole, two iterates and their products


def add_cost(cost: RankCost, run: Run) -> None:
    """The planned model has one tensor rank's part of a few layers, which stand for the rest."""
    grid, zero = run.grid, run.config.parallel.zero
    sizes = [matrix.numel() for matrix in hidden_matrices(run.model)]
    if not sizes:
        return
    cost.update.buffers = max(cost.update.buffers, _COPIES * _FP32 * max(sizes) * grid.split_ranks)
    layers = transformer_layers(run.model)
    sampled = [layer for layer in layers if list(layer.parameters())]
    elements = sum(sizes) * len(layers) // len(sampled) // grid.stages
    matrix_bytes, ranks = _FP32 * min(elements, cost.trained), grid.data_ranks
    # Without ZeRO, a matrix's owner sends its update to every data-parallel rank. With ZeRO-3,
    # shards go to the owner and back. ZeRO-1 and 2 split few matrices, but gather weights twice.
    trips = {0: 1, 3: 2 / ranks}.get(zero, 0)
    sent = int(matrix_bytes * trips * (ranks - 1) / ranks)
    cost.traffic["muon"] = Traffic("data", sent, ring=False)
    if zero in (1, 2) and "weights" in cost.traffic:
        cost.traffic["weights"].bytes *= 2
    across = int(2 * matrix_bytes / ranks * (grid.split_ranks - 1) / grid.split_ranks)
    axis: Any = "expert" if grid.expert_ranks > 1 else "tensor"
    cost.traffic[f"muon, {axis}"] = Traffic(axis, across, ring=False)
