"""Compare the hosts of a run before they start, and pass host 0's settings to the others."""

import dataclasses
import functools
import hmac
import json
import operator
import os
import socket
from collections.abc import Iterator
from typing import Any

from isotrain.config.content import named_files, options_of
from isotrain.config.convert import from_dict, to_dict
from isotrain.config.options import OptionInfo
from isotrain.config.plugins import to_plain
from isotrain.config.schema import Config
from isotrain.runtime.job import Agreement, Job
from isotrain.support.digests import files_digest
from isotrain.support.errors import UserError
from isotrain.support.version import __version__


def introduction(config: Config) -> dict[str, Any]:
    """Describe this host and its config. It needs none of the checks to have run."""
    pinned = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {
        "version": __version__,
        "name": socket.gethostname(),
        "cores": f"{socket.gethostname()}{pinned}",
        "config": {key: _comparable(value, info) for key, value, info in _shared_keys(config)},
    }


def proof(token: str, challenge: str) -> str:
    """Shows that a host knows the token, and gives a listener nothing that it could use again."""
    return hmac.new(token.encode(), challenge.encode(), "sha256").hexdigest()


def is_of_this_run(leader: dict[str, Any], caller: dict[str, Any]) -> bool:
    """Whether a caller's introduction comes from one of our hosts, perhaps a misconfigured one.

    The caller must know the number of hosts and most of the config, because the error about
    differing configs will show it the other values.
    """
    if not leader.keys() <= caller.keys() or not isinstance(caller["config"], dict):
        return False
    same = {key for key, value in leader["config"].items() if caller["config"].get(key) == value}
    return "cluster.hosts" in same and len(same) > len(leader["config"]) / 2


def compare_configs(leader: dict[str, Any], caller: dict[str, Any], title: str) -> None:
    """Raise a UserError unless two introductions agree. `leader` is host 0's."""
    if caller["version"] != leader["version"]:
        raise UserError(
            f"{title.capitalize()} runs Isotrain {caller['version']} and host 0 runs "
            f"{leader['version']}. Install the same version on every host."
        )
    here, there = leader["config"], caller["config"]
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


def compare_jobs(job: Job, found: dict[str, Any], title: str) -> None:
    """Raise a UserError unless another host's findings are those of host 0's job."""
    if lines := [
        f"The {name} on {title} differs from that on host 0. Give every host the same copy."
        for name in sorted(job.identity.keys() | found["identity"].keys())
        if job.identity.get(name) != found["identity"].get(name)
    ]:
        raise UserError(*lines)
    if found["device"] != job.facts.device:
        raise UserError(
            f"Host 0 would train on {job.facts.device}, and {title} on {found['device']}. "
            "Run `isotrain doctor` on the one without a GPU."
        )


def terms(job: Job) -> dict[str, Any]:
    """Collect what host 0 has settled, to send to the other hosts."""
    shared = {
        key: to_plain(value)
        for key, value, info in _shared_keys(job.config)
        if not (info.content or info.part_of)
    }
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


def _shared_keys(config: Config) -> Iterator[tuple[str, Any, OptionInfo]]:
    """The run's name is left out, since it follows a file's name and only names the folder."""
    return (option for option in options_of(config) if option[0] != "run.name")


def _comparable(value: Any, info: OptionInfo) -> str:
    """Hosts may keep their files at different paths. `compare_jobs` covers data and models."""
    if info.part_of and not isinstance(value, float | None):
        return "given"
    if info.content and value:
        return f"content with the digest {files_digest(named_files(value, info))[:12]}"
    return json.dumps(to_plain(value), sort_keys=True)
