"""Registries of tasks, optimizers and the like. A member is an entry point in `isotrain.KIND`."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from isotrain.config.suggest import did_you_mean, one_of
from isotrain.config.user_files import file_and_name, import_file
from isotrain.support.errors import UserError


class Registry(Mapping[str, Any]):
    """The members of one kind, by name. Listing the names imports no member."""

    def __init__(self, kind: str, base: type | None = None, files: bool = False) -> None:
        """With `files`, a name may also be `FILE.py:NAME`, or `FILE.py` if that has one member."""
        self.kind, self.group, self._base, self._files = kind, f"isotrain.{kind}", base, files

    def __getitem__(self, name: str) -> Any:
        if self._files and (named := file_and_name(name)):
            return self._from_file(*named)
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

    def _from_file(self, file: Path, name: str | None) -> Any:
        if not file.is_file():
            raise UserError(f"The {self.kind} {file} is not a file. Check the path.")
        try:
            module = import_file(file)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"The {self.kind} {file} fails to import: {cause}.") from error
        found = {key: value for key, value in vars(module).items() if self._fits(value, module)}
        if name and name not in vars(module):
            raise UserError(f"{file} has no {name}.{did_you_mean(name, found)}")
        if not name and len(found) > 1:
            raise UserError(f"{file} has {one_of(found, 'and')}. Name one, as {file}:NAME.")
        member = vars(module)[name] if name else next(iter(found.values()), None)
        if self._base and not _is_subclass(member, self._base):
            raise UserError(
                f"The {self.kind} in {file} must be a @dataclass(frozen=True) that extends "
                f"isotrain.{self._base.__name__}."
            )
        if member is None:
            raise UserError(f"{file} defines no {self.kind}. Name one, as {file}:NAME.")
        if self._base:
            member._loaded_from = file.absolute(), module.__source__, name or member.__name__
        return member

    def _fits(self, value: Any, module: ModuleType) -> bool:
        is_own = getattr(value, "__module__", None) == module.__name__
        if self._base:
            return is_own and _is_subclass(value, self._base)
        is_public_function = inspect.isfunction(value) and not value.__name__.startswith("_")
        return (is_own and is_public_function) or type(value).__name__.lower() == self.kind

    def working(self) -> dict[str, Any]:
        """Import every member that loads. A broken member fails only the runs that choose it."""
        members = {}
        for name in self:
            with contextlib.suppress(UserError):
                members[name] = self[name]
        return members

    def __contains__(self, name: object) -> bool:
        is_file = self._files and file_and_name(str(name))
        return bool(is_file) or name in entry_points(self.group)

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
