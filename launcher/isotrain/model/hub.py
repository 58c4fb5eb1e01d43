"""A model's files, from its folder or from one commit on the Hub."""

import json
from dataclasses import replace
from pathlib import Path

from transformers.utils import cached_file
from transformers.utils.hub import cached_files, extract_commit_hash

from isotrain.config.sections.model import ModelConfig
from isotrain.config.text import read_path
from isotrain.support.errors import UserError


def pinned(options: ModelConfig) -> ModelConfig:
    """The options, with the revision replaced by the commit that it names now.

    Files of a commit cannot change between two reads, and come from the cache with no request.
    """
    if options.name is None or read_path(options.name).exists():
        return options
    try:
        commit = extract_commit_hash(str(model_file(options, "config.json")), None)
    except (OSError, ValueError):
        return options  # loading its config will say what is wrong
    return replace(options, revision=commit or options.revision)


def model_file(options: ModelConfig, name: str) -> Path | None:
    """A file of the model's folder or Hub repository, downloaded if need be."""
    found = cached_file(
        _source(options),
        name,
        revision=options.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def weight_files(options: ModelConfig) -> list[Path]:
    config = model_file(options, "config.json")
    names = ["model.safetensors", "pytorch_model.bin"]
    if config and (named := json.loads(config.read_bytes()).get("transformers_weights")):
        names = [str(named).removesuffix(".index.json")]
    for name in names:
        if single := model_file(options, name):
            return [single]
        if index := model_file(options, f"{name}.index.json"):
            weight_map = json.loads(index.read_text())["weight_map"]
            return _shards(options, sorted(set(weight_map.values())))
    raise UserError(
        f"model.name={options.name} has no weights that could be fetched. Check the folder or the "
        "network, or set model.pretrained=false to start from random ones."
    )


def _shards(options: ModelConfig, names: list[str]) -> list[Path]:
    """Downloads the shards in parallel."""
    source = _source(options)
    if Path(source).is_dir() and (missing := [n for n in names if not Path(source, n).is_file()]):
        raise UserError(f"{options.name} lacks {missing[0]}. Copy or download it again.")
    try:
        return [Path(file) for file in cached_files(source, names, revision=options.revision)]
    except Exception as error:  # The Hub's client also raises its HTTP library's exceptions.
        raise UserError(
            f"The weights of {options.name} could not be downloaded: {first_line(error)}\n"
            "Check the network and the disk. The same command goes on where the download stopped."
        ) from error


def first_line(error: Exception) -> str:
    """The first line of an error from the Hub's client, or its type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _source(options: ModelConfig) -> str:
    return str(read_path(str(options.name)))
