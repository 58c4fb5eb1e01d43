"""Name the rank that holds a run up. Its peers are silent too, since they wait for it."""

import linecache
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from isotrain.launch.failures import Failure, log_of

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COMMUNICATION = re.compile(r"/(torch/distributed|deepspeed/comm)/")
_IDLE = re.compile(r"/(threading|queue|concurrent/futures/\w+)\.py$")
_WAITS_FOR_PEERS = re.compile(r"(work|handle|request)\w*\.wait\(|synchronize\(|TCPStore\(")


@dataclass(frozen=True)
class Standing:
    """Where a running rank stands."""

    rank: int
    title: str
    phase: str
    silent: float  # seconds since it entered that phase
    frozen: bool = False  # by SIGSTOP or a debugger
    frame: str = ""  # the innermost Python frame
    waiting: bool = False  # that frame is an exchange with other ranks
    collectives: dict[str, int] = field(default_factory=dict)  # that it has started, by group


def innermost_frame(stack: str) -> tuple[str, bool]:
    """From faulthandler's dump: the main thread's, or if it waits for a thread, that one's."""
    threads = reversed(stack.split("(most recent call first):"))  # the main thread comes last
    frames = [match for thread in threads if (match := _FRAME.search(thread))]
    if not frames:
        return "", False
    match = next((frame for frame in frames if not _IDLE.search(frame[1])), frames[0])
    file, line, function = match.groups()
    source = linecache.getline(file, int(line))
    waiting = bool(_COMMUNICATION.search(file) or _WAITS_FOR_PEERS.search(source))
    return f"{file}, line {line}, in {function}", waiting


def culprits(standings: Sequence[Standing]) -> list[Standing]:
    """Frozen ranks; else, of those that others wait for, the ones in the oldest phase."""
    if frozen := [standing for standing in standings if standing.frozen]:
        return frozen
    not_waiting = [standing for standing in standings if not standing.waiting]
    suspects = _behind(standings) or not_waiting or standings
    oldest = max(suspects, key=lambda standing: standing.silent)
    return [standing for standing in suspects if standing.phase == oldest.phase]


def _behind(standings: Sequence[Standing]) -> list[Standing]:
    """The ranks that have not started a collective that others have, and are ahead in no group."""
    counts = defaultdict(list)
    for standing in standings:
        for group, count in standing.collectives.items():
            counts[group].append(count)
    return [
        standing
        for standing in standings
        if any(own < max(counts[group]) for group, own in standing.collectives.items())
        and not any(own > min(counts[group]) for group, own in standing.collectives.items())
    ]


def hang(standings: Sequence[Standing], timeout: float, logs: str) -> Failure:
    guilty = culprits(standings)
    lines = [f"The run made no progress for cluster.timeout={timeout:g} seconds."]
    for standing in guilty[:8]:
        state = "is stopped by a signal" if standing.frozen else "hangs"
        at = f" at {standing.frame}" if standing.frame else ""
        lines.append(f"{standing.title} ({standing.phase}) {state}{at}.")
    if len(guilty) > 8:
        lines.append(f"So do {len(guilty) - 8} more ranks.")
    lines.append(f"Its log: {logs}/{log_of(guilty[0].rank)}")
    lines.append("If this stage is only slow, raise cluster.timeout.")
    return Failure("\n".join(lines))
