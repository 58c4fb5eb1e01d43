"""Compare the hosts of a run before they start, and pass host 0's settings to the others."""

import dataclasses
import fnmatch
import functools
import hashlib
import json
import operator
import os
import socket
from collections.abc import Iterator
from typing import Any

from isotrain.config.convert import from_dict, to_dict
from isotrain.config.options import info_of
from isotrain.config.plugins import PluginSections, to_plain
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.errors import UserError
from isotrain.job import Agreement, Job
from isotrain.version import __version__

# Hosts may keep these at different paths. `Job.identity` covers the content of the first two kinds.
_DATA = ("data.train", "data.eval")
_MODEL = ("model.name", "model.tokenizer", "model.chat_template", "task.teacher")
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


def compare_configs(ours: dict[str, Any], theirs: dict[str, Any], title: str) -> None:
    """Raise a UserError unless two introductions agree. The first is host 0's."""
    if theirs["version"] != ours["version"]:
        raise UserError(
            f"{title.capitalize()} runs Isotrain {theirs['version']} and host 0 runs "
            f"{ours['version']}. Install the same version on every host."
        )
    here, there = ours["config"], theirs["config"]
    if lines := [
        f"  {key}: {here.get(key, 'unset')} on host 0, {there.get(key, 'unset')} on {title}"
        for key in sorted(here.keys() | there.keys())
        if here.get(key) != there.get(key)
    ]:
        raise UserError(
            f"The configs of host 0 and {title} differ:",
            *lines,
            "Run the same command on every host, with only cluster.host_rank changed.",
        )


def findings(job: Job) -> dict[str, Any]:
    """Collect what a host's checks have found, to send to host 0."""
    return {"identity": job.identity, "device": job.facts.device}


def compare_jobs(job: Job, theirs: dict[str, Any], title: str) -> None:
    """Raise a UserError unless another host's findings are those of host 0's job."""
    if lines := [
        f"The {name} on {title} differs from that on host 0. Give every host the same copy."
        for name in sorted(job.identity.keys() | theirs["identity"].keys())
        if job.identity.get(name) != theirs["identity"].get(name)
    ]:
        raise UserError(*lines)
    if theirs["device"] != job.facts.device:
        raise UserError(
            f"Host 0 would train on {job.facts.device}, and {title} on {theirs['device']}. "
            "Run `isotrain doctor` on the one without a GPU."
        )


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
    values = to_dict(job.config)
    for key, value in terms["config"].items():
        *sections, name = key.split(".")
        functools.reduce(operator.getitem, sections, values)[name] = value
    agreement = Agreement(**terms["agreement"] | {"plugins": tuple(terms["agreement"]["plugins"])})
    return dataclasses.replace(
        job, config=from_dict(values), agreement=agreement, done_steps=terms["done_steps"]
    )


def _shared_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(section, PluginSections):
        members = dict(section)
    else:
        fields = (field for field in dataclasses.fields(section) if not info_of(field).per_host)
        members = {field.name: getattr(section, field.name) for field in fields if field.init}
    for name, value in members.items():
        if isinstance(value, PluginSections) or dataclasses.is_dataclass(value):
            yield from _shared_keys(value, f"{prefix}{name}.")
        elif prefix + name != "run.name":  # It follows a file's name and only names the folder.
            yield prefix + name, to_plain(value)


def _is_path(key: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in (*_DATA, *_MODEL, *_FILES))


def _comparable(key: str, value: Any) -> str:
    if key in _DATA and not isinstance(value, float | None):
        return "files"
    if key in _MODEL and value is not None:
        return "a model" if key == "model.name" else "given"
    if _is_path(key) and isinstance(value, str):
        try:
            digest = hashlib.sha256(read_path(value).read_bytes()).hexdigest()
        except OSError:
            return "an unreadable file"
        return f"a file with SHA-256 {digest[:12]}"
    return json.dumps(value, sort_keys=True)
