"""Describes a section's keys, for `isotrain plugins` and the reference page."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from isotrain.config.options import Mark, info_of, key_fields
from isotrain.config.plugins import to_plain
from isotrain.config.validate import (
    default_of,
    describe,
    describe_limits,
    is_section,
    show,
    types_of,
)


@dataclass(frozen=True)
class KeyEntry:
    key: str
    accepts: str
    default: str | None  # None: the key must be set
    mark: Mark
    per_host: bool
    help: str


def entries(section: type, prefix: str, mark: Mark = Mark.MEANING) -> Iterator[KeyEntry]:
    for field in key_fields(section):
        kind, info, default = types_of(section)[field.name], info_of(field), default_of(field)
        if is_section(kind):
            yield from entries(kind, f"{prefix}{field.name}.", info.mark or mark)
            continue
        yield KeyEntry(
            key=prefix + field.name,
            accepts="; ".join(filter(None, (describe(kind), describe_limits(info)))),
            default=None if default is dataclasses.MISSING else show(to_plain(default)),
            mark=info.mark or mark,
            per_host=info.per_host,
            help=info.help,
        )
