"""The errors that reach users, each with its exit status."""

import errno
import os
from collections.abc import Iterator


class IsotrainError(Exception):
    """Shown as its message alone, with no traceback."""

    exit_status = 1


class UserError(IsotrainError):
    """The user's mistakes. Each message says what, where and what to do."""

    exit_status = 2

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n".join(self.messages)


class OtherMeaning(UserError):
    """The run's folder holds a run that this config does not continue."""


class Outage(UserError):
    """A data store that does not answer now, and may do so later."""


class RunFailed(IsotrainError):
    """A run that started and could not go on."""


class RunStopped(IsotrainError):
    """A run that was asked to stop, and that the same command resumes."""

    exit_status = 75


class PluginError(IsotrainError):
    """An error inside a plugin. The message names the plugin and the hook."""

    def __init__(self, *message: object, plugin: str | None = None) -> None:
        super().__init__(*message)
        self.plugin = plugin


def disk_advice(error: Exception | str) -> str:
    """The fix for a failed write. Libraries keep the system's message and drop its errno."""
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return "Make room on the disk"
    if any(os.strerror(code) in str(error) for code in (errno.EROFS, errno.EACCES, errno.EPERM)):
        return "Make the folder writable"
    return "Check the disk"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its chain of `__cause__`s."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def cause_of(error: BaseException) -> str:
    """A library's message as one short clause."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
