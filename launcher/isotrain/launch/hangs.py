"""Name the rank that holds a run up. Its peers are silent too, since they wait for it."""

import linecache
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from isotrain.launch.failures import Failure, log_of

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COMMUNICATION = re.compile(r"/(torch/distributed|deepspeed/comm)/")
_IDLE = re.compile(r"/(threading|queue|concurrent/futures/\w+)\.py$")
_WAITS_FOR_PEERS = re.compile(r"(work|handle|request)\w*\.wait\(|synchronize\(|TCPStore\(")


class Heartbeat(NamedTuple):
    """A running rank's latest report of where it is."""

    rank: int
    title: str
    phase: str
    silent: float  # Seconds since the rank entered the phase.
    frozen: bool = False  # SIGSTOP or a debugger has stopped it.
    frame: str = ""  # Its innermost Python frame.
    waiting: bool = False  # That frame is communicating with other ranks.
    collectives: Mapping[str, int] = {}  # How many it has started in each process group.


def innermost_frame(stack: str) -> tuple[str, bool]:
    """Find in faulthandler's dump where a rank is, and whether it waits there for other ranks.

    The main thread counts, unless it is waiting for another thread.
    """
    threads = reversed(stack.split("(most recent call first):"))  # The main thread comes last.
    frames = [match for thread in threads if (match := _FRAME.search(thread))]
    if not frames:
        return "", False
    match = next((frame for frame in frames if not _IDLE.search(frame[1])), frames[0])
    file, line, function = match.groups()
    source = linecache.getline(file, int(line))
    waiting = bool(_COMMUNICATION.search(file) or _WAITS_FOR_PEERS.search(source))
    return f"{file}, line {line}, in {function}", waiting


def culprits(heartbeats: Sequence[Heartbeat]) -> list[Heartbeat]:
    """Blame frozen ranks first, and otherwise those that others have waited for the longest."""
    if frozen := [heartbeat for heartbeat in heartbeats if heartbeat.frozen]:
        return frozen
    not_waiting = [heartbeat for heartbeat in heartbeats if not heartbeat.waiting]
    suspects = _behind(heartbeats) or not_waiting or heartbeats
    oldest = max(suspects, key=lambda heartbeat: heartbeat.silent)
    return [heartbeat for heartbeat in suspects if heartbeat.phase == oldest.phase]


def _behind(heartbeats: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that have not started a collective that others have, and are ahead in no group."""
    counts = defaultdict(list)
    for heartbeat in heartbeats:
        for group, count in heartbeat.collectives.items():
            counts[group].append(count)
    return [
        heartbeat
        for heartbeat in heartbeats
        if any(count < max(counts[group]) for group, count in heartbeat.collectives.items())
        and not any(count > min(counts[group]) for group, count in heartbeat.collectives.items())
    ]


def hang(heartbeats: Sequence[Heartbeat], timeout: float, folder: Path) -> Failure:
    blamed = culprits(heartbeats)
    lines = [f"The run made no progress for cluster.timeout={timeout:g} seconds."]
    for heartbeat in blamed[:8]:
        state = "is stopped by a signal" if heartbeat.frozen else "hangs"
        at = f" at {heartbeat.frame}" if heartbeat.frame else ""
        lines.append(f"{heartbeat.title} ({heartbeat.phase}) {state}{at}.")
    if len(blamed) > 8:
        lines.append(f"So do {len(blamed) - 8} more ranks.")
    lines.append(f"Its log: {folder / log_of(blamed[0].rank)}")
    lines.append("If this stage is only slow, raise cluster.timeout.")
    return Failure("\n".join(lines))
