"""Deals a global batch to hosts, then to their devices, so that each gets a like load."""

import heapq
from collections import defaultdict
from collections.abc import Sequence


def deal(lengths: Sequence[int], hosts: Sequence[int]) -> list[list[int]]:
    """Positions in the batch for each rank, given each rank's host.

    Row counts differ by at most one, and every position is dealt once.
    """
    ranks_of = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_of[host].append(rank)
    teams = list(ranks_of.values())
    even, spare = divmod(len(lengths), len(hosts))
    # Spare rows go to each host's first device before any host's second.
    turns = sorted(range(len(hosts)), key=lambda rank: ranks_of[hosts[rank]].index(rank))
    quotas = {rank: even + (turn < spare) for turn, rank in enumerate(turns)}

    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    host_quotas = [sum(quotas[rank] for rank in team) for team in teams]
    by_host = _balance(longest_first, lengths, host_quotas, [len(team) for team in teams])
    shares: list[list[int]] = [[] for _ in hosts]
    for team, positions in zip(teams, by_host, strict=True):
        by_device = _balance(positions, lengths, [quotas[rank] for rank in team], [1] * len(team))
        for rank, share in zip(team, by_device, strict=True):
            shares[rank] = share
    return shares


def _balance(
    longest_first: list[int], lengths: Sequence[int], quotas: list[int], devices: list[int]
) -> list[list[int]]:
    """Give each row to the taker with the fewest tokens per device that still has room."""
    shares: list[list[int]] = [[] for _ in quotas]
    # Among equals, the one with fewer rows to take gets the longer row.
    open_takers = sorted((0.0, quota, taker) for taker, quota in enumerate(quotas) if quota)
    for position in longest_first:
        load, quota, taker = heapq.heappop(open_takers)
        shares[taker].append(position)
        if len(shares[taker]) < quota:
            heapq.heappush(open_takers, (load + lengths[position] / devices[taker], quota, taker))
    return shares
