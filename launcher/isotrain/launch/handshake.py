"""Compare the hosts of a run before they start, and pass host 0's settings to the others."""

import dataclasses
import fnmatch
import hashlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isotrain.config.options import info_of
from isotrain.config.plugins import PluginSections, to_plain
from isotrain.config.schema import Config
from isotrain.job import Agreement, Job
from isotrain.version import __version__

# Hosts may keep these at different paths. `Job.identity` covers the content of the first two kinds.
_DATA = ("data.train", "data.eval")
_MODEL = ("model.name", "model.tokenizer", "model.chat_template")
_FILES = ("deepspeed_file", "plugins.*.file")


def introduction(config: Config) -> dict[str, Any]:
    """Describe this host and its config. It needs none of the checks to have run."""
    pinned = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {
        "version": __version__,
        "name": socket.gethostname(),
        "cores": f"{socket.gethostname()}{pinned}",
        "config": {key: _comparable(key, value) for key, value in _shared_keys(config)},
    }


def is_of_this_run(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether a stranger's introduction is that of one of our hosts, perhaps with a mistake.

    It must know the number of hosts and most of the config, since it will be told the rest.
    """
    if not ours.keys() <= theirs.keys() or not isinstance(theirs["config"], dict):
        return False
    same = {key for key, value in ours["config"].items() if theirs["config"].get(key) == value}
    return "cluster.hosts" in same and len(same) > len(ours["config"]) / 2


def config_differences(ours: dict[str, Any], theirs: dict[str, Any], title: str) -> list[str]:
    """Compare two introductions, the first being host 0's."""
    if theirs["version"] != ours["version"]:
        return [
            f"{title.capitalize()} runs Isotrain {theirs['version']} and host 0 runs "
            f"{ours['version']}. Install the same version on every host."
        ]
    here, there = ours["config"], theirs["config"]
    lines = [
        f"  {key}: {here.get(key, 'unset')} on host 0, {there.get(key, 'unset')} on {title}"
        for key in sorted(here.keys() | there.keys())
        if here.get(key) != there.get(key)
    ]
    if not lines:
        return []
    return [
        f"The configs of host 0 and {title} differ:",
        *lines,
        "Run the same command on every host, with only cluster.host_rank changed.",
    ]


def identity_differences(ours: dict[str, str], theirs: dict[str, str], title: str) -> list[str]:
    return [
        f"The {name} on {title} differs from that on host 0. Give every host the same copy."
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    ]


def terms(job: Job) -> dict[str, Any]:
    """Collect what host 0 has settled, to send to the other hosts."""
    shared = {key: value for key, value in _shared_keys(job.config) if not _is_path(key)}
    return {
        "config": shared,
        "agreement": dataclasses.asdict(job.agreement),
        "done_steps": job.done_steps,
    }


def accept(job: Job, terms: dict[str, Any]) -> Job:
    """Apply host 0's terms to this host's job, which keeps its per-host keys, paths and data."""
    agreement = terms["agreement"] | {"plugins": tuple(terms["agreement"]["plugins"])}
    return dataclasses.replace(
        job,
        config=_with_values(job.config, terms["config"], ""),
        agreement=Agreement(**agreement),
        done_steps=terms["done_steps"],
    )


def _shared_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in _members(section).items():
        if _is_section(value):
            yield from _shared_keys(value, f"{prefix}{name}.")
        elif prefix + name != "run.name":  # It follows a file's name and only names the folder.
            yield prefix + name, to_plain(value)


def _with_values(section: Any, values: dict[str, Any], prefix: str) -> Any:
    changes = {}
    for name, value in _members(section).items():
        key = prefix + name
        if _is_section(value):
            if (settled := _with_values(value, values, f"{key}.")) is not value:
                changes[name] = settled
        elif key in values and _text(to_plain(value)) != _text(values[key]):
            changes[name] = values[key]
    if not changes:
        return section
    if isinstance(section, PluginSections):
        return PluginSections({**section, **changes})
    return dataclasses.replace(section, **changes)


def _is_section(value: Any) -> bool:
    return isinstance(value, PluginSections) or dataclasses.is_dataclass(value)


def _members(section: Any) -> dict[str, Any]:
    if isinstance(section, PluginSections):
        return dict(section)
    fields = (field for field in dataclasses.fields(section) if not info_of(field).per_host)
    return {field.name: getattr(section, field.name) for field in fields if field.init}


def _is_path(key: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in (*_DATA, *_MODEL, *_FILES))


def _comparable(key: str, value: Any) -> str:
    if key in _DATA and not isinstance(value, float | None):
        return "files"
    if key in _MODEL and value is not None:
        return "a model" if key == "model.name" else "given"
    if _is_path(key) and isinstance(value, str):
        try:
            digest = hashlib.sha256(Path(value).expanduser().read_bytes()).hexdigest()
        except OSError:
            return "an unreadable file"
        return f"a file with SHA-256 {digest[:12]}"
    return _text(value)


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
