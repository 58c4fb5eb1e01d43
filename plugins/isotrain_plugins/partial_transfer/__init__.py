"""Each tensor-parallel rank sends only its slice to the next stage, whose ranks gather them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import NotNeeded, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, RankCost, Run, StageTransfer

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 200  # a transfer by any other plugin comes first


@dataclass(frozen=True)
class Options:
    check_equal: bool = option(
        False, "For debugging: stop if the tensor ranks' tensors differ before they are sliced."
    )


@hookimpl
def stand_down(config: Config) -> str | None:
    parallel = config.parallel
    if parallel.pipeline == 1 or parallel.tensor == 1:
        return NotNeeded("it needs both parallel.pipeline and parallel.tensor above 1")
    if parallel.sequence:
        return (
            "with parallel.sequence=true the tensor ranks hold different positions, so each "
            "already sends only its own part"
        )
    return None


@hookimpl
def stage_transfer(run: Run) -> StageTransfer:
    from isotrain_plugins.partial_transfer.slices import Slices

    grid, options = run.grid, run.config.plugins.partial_transfer
    return Slices(
        grid.tensor_rank, grid.tensor_ranks, grid.tensor_group, options.check_equal, _counts(run)
    )


@hookimpl
def estimate(cost: RankCost, run: Run) -> None:
    from isotrain import Traffic

    ranks, gathered = run.grid.tensor_ranks, 0
    for key in ("next_stage", "previous_stage"):
        if sent := cost.traffic.get(key):
            sent.bytes //= ranks
            gathered += sent.bytes * (ranks - 1)  # as much arrives as leaves
    cost.traffic["partial_transfer"] = Traffic("tensor", gathered)


@hookimpl
def report(run: Run) -> dict[str, Any]:
    counts = _counts(run)
    sent, whole, gathered = map(
        int, run.grid.add_up(counts["sent"], counts["whole"], counts["gathered"])
    )
    return {
        "bytes_sent": sent,
        "bytes_saved": whole - sent,
        "bytes_gathered": gathered,
        "baseline": {"what": "every tensor rank sends the whole tensor", "bytes_sent": whole},
    }


def _counts(run: Run) -> Counter[str]:
    counts: Counter[str] = run.state("partial_transfer").setdefault("counts", Counter())
    return counts
