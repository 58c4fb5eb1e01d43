"""Splits each global batch by host, then by device, so that a rank loads only its own rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from isotrain import hookimpl
from isotrain_plugins.host_split.partition import partition_batch

if TYPE_CHECKING:
    from isotrain import Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 200  # a split by any other plugin comes first


@hookimpl
def split_batch(lengths: Sequence[int], run: Run) -> list[int]:
    grid = run.grid
    shares = partition_batch(lengths, grid.data_hosts)
    this_host = grid.data_hosts[grid.data_rank]
    counts = _counts(run)
    counts["rows"] += len(lengths)
    counts["rank_rows"] += len(shares[grid.data_rank])
    counts["host_rows"] += sum(
        len(share) for share, host in zip(shares, grid.data_hosts, strict=True) if host == this_host
    )
    counts["tokens"] += sum(lengths)
    counts["busiest"] += max(sum(lengths[position] for position in share) for share in shares)
    counts["busiest_unsplit"] += max(
        sum(lengths[rank :: len(shares)]) for rank in range(len(shares))
    )
    return shares[grid.data_rank]


@hookimpl
def report(run: Run) -> dict[str, Any]:
    counts = _counts(run)
    mean_load = (counts["tokens"] / run.config.data_parallel) or 1
    return {
        "rows_loaded_by_rank": counts["rank_rows"],
        "rows_loaded_by_host": counts["host_rows"],
        "busiest_rank_over_mean": counts["busiest"] / mean_load,
        "baseline": {
            "what": "every rank loads each whole batch, and keeps every n-th row",
            "rows_loaded_by_rank": counts["rows"],
            "busiest_rank_over_mean": counts["busiest_unsplit"] / mean_load,
        },
    }


def _counts(run: Run) -> Counter[str]:
    counts: Counter[str] = run.state("host_split").setdefault("counts", Counter())
    return counts
