"""Say why an attempt ended badly, in a form that can also cross the network."""

import re
import signal
import traceback
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from isotrain.launch.secrets import redact
from isotrain.support.errors import (
    IsotrainError,
    OtherMeaning,
    Outage,
    PluginError,
    RunFailed,
    RunStopped,
    UserError,
    causes,
)
from isotrain.support.out_of_memory import MEMORY_ADVICE, is_out_of_memory

MEMORY, OUTAGE, HOSTS = "memory", "outage", "hosts"
AT_ONCE = "at once; steps since the last save are lost"

_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Socket closed|Timed out waiting|connectFullMesh"
    r"|remote process exited|ncclRemoteError|communicator was aborted|gloo/transport"
)
_ERRORS = {
    kind.__name__: kind for kind in (OtherMeaning, UserError, RunFailed, RunStopped, PluginError)
}


@dataclass(eq=False)
class Failure(Exception):
    message: str
    error: str = "RunFailed"  # The name of the class to raise, which sets the exit status.
    final: bool = False  # A restart would fail in the same way.
    raised: bool = False  # The rank's own code raised it, unlike a kill, a hang or a lost host.
    echo: bool = False  # It is a broken connection, most likely caused by another rank.
    again: bool = False  # Another attempt follows.
    cause: str = ""  # MEMORY, OUTAGE or HOSTS, which have remedies of their own.
    relayed: bool = False  # It came from host 0, which shows it too and has decided on `again`.

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: "IsotrainError | Failure") -> "Failure":
        if isinstance(error, Failure):
            return error
        kind = next((name for name in _ERRORS if isinstance(error, _ERRORS[name])), "RunFailed")
        outage = any(isinstance(cause, Outage) for cause in causes(error))
        return cls(redact(str(error)), kind, final=not outage, cause=OUTAGE if outage else "")

    def event(self) -> dict[str, Any]:
        return {"type": "failed", "failure": asdict(self)}

    def exception(self) -> IsotrainError:
        return _ERRORS.get(self.error, RunFailed)(self.message)


def stopped(folder: Path | str, detail: str) -> Failure:
    message = f"Stopped {detail}. To resume, run the same command again; its folder is {folder}."
    return Failure(message, "RunStopped", final=True)


def log_of(rank: int) -> Path:
    """A rank's log, relative to the run's folder."""
    return Path("logs", f"rank-{rank}.log")


def rank_raised(error: BaseException, where: str, log: str) -> Failure:
    """Describe an exception in a rank. `where` names the rank and its phase."""
    if is_out_of_memory(error):
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return out_of_memory(where, redact(cause), log)
    echo = any(_is_broken_connection(cause) for cause in causes(error))
    if isinstance(error, IsotrainError):
        known = Failure.of(error)
        message = f"{known.message}\n{where} stopped the run. Its log: {log}"
        if known.cause == OUTAGE:  # Its text may look like a broken connection between ranks.
            return replace(known, message=message)
        # The core raises only errors that it has diagnosed. A plugin's error may be transient.
        final = not echo and not isinstance(error, PluginError)
        return Failure(message, known.error, final, raised=not echo, echo=echo)
    trace = "".join(traceback.format_exception(error)).rstrip()
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        trace += "\nThat is an error of torch's compiler. Go on with train.compile=false."
    return Failure(redact(f"{where} failed:\n{trace}\nIts log: {log}"), raised=not echo, echo=echo)


def out_of_memory(where: str, cause: str, log: str) -> Failure:
    message = f"{where} ran out of memory: {cause}\n{MEMORY_ADVICE}\nIts log: {log}"
    return Failure(message, final=True, cause=MEMORY)


def with_less_memory(failure: Failure) -> Failure:
    """The same failure, for a run that can go on with a smaller micro-batch or leaner options."""
    message = f"{failure.message.splitlines()[0]}\nThe run goes on with less, from its last save."
    return Failure(message, cause=MEMORY)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} before its work was done"
    try:
        return f"was killed by {signal.Signals(-code).name} (signal {-code})"
    except ValueError:
        return f"was killed by signal {-code}"


def _is_broken_connection(error: BaseException) -> bool:
    if type(error).__name__ in ("DistNetworkError", "DistStoreError"):
        return True
    return isinstance(error, RuntimeError) and bool(_BROKEN_CONNECTION.search(str(error)))
