"""Registries of tasks, optimizers and the like. A member is an entry point in `isotrain.KIND`."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from isotrain.config.suggest import one_of
from isotrain.support.errors import UserError


class Registry(Mapping[str, Any]):
    """The members of one kind, by name. Listing the names imports no member."""

    def __init__(self, kind: str, base: type | None = None) -> None:
        self.kind, self.group, self._base = kind, f"isotrain.{kind}", base

    def __getitem__(self, name: str) -> Any:
        claims = entry_points(self.group)[name]
        if len(claims) > 1:
            owners = one_of(sorted(claims), "and")
            raise UserError(f"The {self.kind} {name} is claimed by {owners}. Uninstall one.")
        ((distribution, entry),) = claims.items()
        try:
            member = entry.load()
        except (Exception, SystemExit) as error:
            raise UserError(
                f"The {self.kind} {name} ({entry.value}) fails to import: {type(error).__name__}:"
                f" {error}. Repair or uninstall {distribution}."
            ) from error
        if self._base and not _is_subclass(member, self._base):
            raise UserError(
                f"The {self.kind} {name} ({entry.value}) must be a @dataclass(frozen=True) that"
                f" extends isotrain.{self._base.__name__}. Repair or uninstall {distribution}."
            )
        return member

    def working(self) -> dict[str, Any]:
        """Import every member that loads. A broken member fails only the runs that choose it."""
        members = {}
        for name in self:
            with contextlib.suppress(UserError):
                members[name] = self[name]
        return members

    def __contains__(self, name: object) -> bool:
        return name in entry_points(self.group)

    def __iter__(self) -> Iterator[str]:
        return iter(entry_points(self.group))

    def __len__(self) -> int:
        return len(entry_points(self.group))


def _is_subclass(member: Any, base: type) -> bool:
    """Without its own @dataclass, a subclass's options would be silently left out."""
    extends = isinstance(member, type) and issubclass(member, base)
    return extends and "__dataclass_fields__" in vars(member)


def entry_points(group: str) -> dict[str, dict[str, metadata.EntryPoint]]:
    """A group's entry points by name, and then by distribution, since two may claim one name."""
    # Installing or removing a package changes its folder's mtime, and so the cache key.
    folders = [Path(entry).absolute() for entry in sys.path]
    state = tuple((path, path.stat().st_mtime_ns) for path in folders if os.access(path, os.F_OK))
    return _scan(state).get(group, {})


@functools.lru_cache(maxsize=1)
def _scan(state: tuple[tuple[Path, int], ...]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    found, name_of = metadata.entry_points(), functools.cache(lambda dist: dist.name)
    isotrain_groups = [group for group in found.groups if group.partition(".")[0] == "isotrain"]
    for group in isotrain_groups:
        for entry in sorted(found.select(group=group), key=lambda entry: entry.name):
            groups.setdefault(group, {}).setdefault(entry.name, {})[name_of(entry.dist)] = entry
    return groups
