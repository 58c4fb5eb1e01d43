"""The result of trying a fast path. This module imports no torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """How a fast path, or a part of the machine, fared when it was tried."""

    name: str
    ok: bool
    detail: str = ""  # what was found; after a failure, its cause
    error: float | None = None  # relative to the plain path's result
    speed: float | None = None  # as a multiple of the plain path's
    skipped: bool = False  # it does not apply to this machine

    @classmethod
    def skip(cls, name: str, reason: str) -> Check:
        return cls(name, True, reason, skipped=True)

    @classmethod
    def raised(cls, name: str, error: Exception) -> Check:
        cause = " ".join(str(error).split())[:300]
        return cls(name, False, f"it raised {type(error).__name__}: {cause}")
