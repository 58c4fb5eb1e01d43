"""Partitions a global batch among hosts, then among their devices, into similar token counts."""

import heapq
from collections import defaultdict
from collections.abc import Sequence


def partition_batch(lengths: Sequence[int], hosts: Sequence[int]) -> list[list[int]]:
    """Positions in the batch for each rank, given each rank's host.

    Row counts differ by at most one, and every position goes to exactly one rank.
    """
    ranks_of = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_of[host].append(rank)
    ranks_by_host = list(ranks_of.values())
    even, spare = divmod(len(lengths), len(hosts))
    # Spare rows go to each host's first device before any host's second.
    turns = sorted(range(len(hosts)), key=lambda rank: ranks_of[hosts[rank]].index(rank))
    quotas = {rank: even + 1 if turn < spare else even for turn, rank in enumerate(turns)}

    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    host_quotas = [sum(quotas[rank] for rank in ranks) for ranks in ranks_by_host]
    by_host = _balance(longest_first, lengths, host_quotas, list(map(len, ranks_by_host)))
    shares: list[list[int]] = [[] for _ in hosts]
    for ranks, positions in zip(ranks_by_host, by_host, strict=True):
        by_device = _balance(positions, lengths, [quotas[rank] for rank in ranks], [1] * len(ranks))
        for rank, share in zip(ranks, by_device, strict=True):
            shares[rank] = share
    return shares


def _balance(
    longest_first: list[int], lengths: Sequence[int], quotas: list[int], devices: list[int]
) -> list[list[int]]:
    """Give each row to the host or device that has the fewest tokens per device, and room left."""
    shares: list[list[int]] = [[] for _ in quotas]
    # At equal loads, the target with fewer rows to take gets the longer row.
    with_room = sorted((0.0, quota, target) for target, quota in enumerate(quotas) if quota)
    for position in longest_first:
        load, quota, target = heapq.heappop(with_room)
        shares[target].append(position)
        if len(shares[target]) < quota:
            heapq.heappush(with_room, (load + lengths[position] / devices[target], quota, target))
    return shares
