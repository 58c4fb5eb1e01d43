"""Runs all the hosts of a run on this machine, over loopback."""

import contextlib
import threading
from dataclasses import replace

from isotrain.launch.attempts import run_host, with_restarts
from isotrain.launch.failures import Failure
from isotrain.launch.follower import Follower
from isotrain.launch.host import Launcher, LaunchResult
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals


def run_all_hosts(first: Launcher) -> LaunchResult:
    """Host 0 runs here, and each other host in a thread that starts once host 0 listens."""
    first = replace(first, token=first.token_for_hosts)
    config, hosts = first.config, first.config.cluster.hosts
    threads: list[threading.Thread] = []

    def run_follower(node_rank: int, port: int) -> None:
        host_config = replace(config, cluster=replace(config.cluster, host_rank=node_rank))
        node, signals, quiet = Node(node_rank, hosts, port=port), StopSignals(), Display(quiet=True)
        launcher = replace(first, config=host_config, node=node, signals=signals, display=quiet)
        with contextlib.suppress(Failure):  # Host 0 reports it, and starts the others anew.
            with_restarts(launcher, None, lambda: Follower(launcher))

    def start_followers(port: int) -> None:
        for node_rank in range(1, hosts):
            thread = threading.Thread(target=run_follower, args=(node_rank, port), daemon=True)
            threads.append(thread)
            thread.start()

    try:
        leader = replace(first, node=Node(0, hosts), listening=start_followers)
        return run_host(leader, config.cluster.restarts)
    finally:
        for thread in threads:
            thread.join(30)
