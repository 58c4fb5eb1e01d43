"""The model's config and tokenizer, kept with the run so that it opens without their source."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.data.rows import PreparedData
from isotrain.model.description import ModelDescription, describe
from isotrain.model.hub import first_line, model_file
from isotrain.model.identity import weights_digest
from isotrain.support.errors import UserError
from isotrain.support.files import replacing

_FOLDER = "description"
_SOURCE = "source.json"  # If a run lacks this file, `complete_description` adds it on resume.
_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    _PROCESSOR_TEMPLATE,
)


def store_description(
    folder: Path, description: ModelDescription, data: PreparedData, asked: str | None
) -> None:
    """`asked` is `model.revision`, which the description has turned into a commit."""
    options, staging = description.options, folder / f".{_FOLDER}"
    shutil.rmtree(staging, ignore_errors=True)
    description.config.save_pretrained(staging)
    generation_config(description, data.stop_ids).to_json_file(staging / "generation_config.json")
    if options.name:
        for name in _PROCESSOR_FILES:
            replaced = name == _PROCESSOR_TEMPLATE and (options.chat_template or options.tokenizer)
            if not replaced and (path := model_file(options, name)):
                shutil.copyfile(path, staging / name)
    if options.image_processor:
        _override_image_processor(staging, options.image_processor)
    _save_tokenizer(description.tokenizer, staging)
    _write_source(staging / _SOURCE, options, data, asked)
    shutil.rmtree(folder / _FOLDER, ignore_errors=True)
    staging.rename(folder / _FOLDER)


def complete_description(
    folder: Path, description: ModelDescription, data: PreparedData, asked: str | None
) -> None:
    """Add what a branch or an older run lacks, once the checks have found the model unchanged."""
    if not (stored := folder / _FOLDER).is_dir():
        store_description(folder, description, data, asked)
    elif not (stored / _SOURCE).exists():
        with replacing(stored / _SOURCE) as path:
            _write_source(path, description.options, data, asked)


def _write_source(path: Path, options: ModelConfig, data: PreparedData, asked: str | None) -> None:
    source: dict[str, Any] = {"name": options.name, "revision": asked, "commit": options.revision}
    source["weights"] = weights_digest(options) if options.pretrained else None
    source["datasets"] = data.commits
    path.write_text(json.dumps(source, indent=2) + "\n")


def _override_image_processor(folder: Path, overrides: dict[str, Any]) -> None:
    """The image processor's settings have their own file, or a section in the processor's file."""
    sections = {"preprocessor_config.json": "", "processor_config.json": "image_processor"}
    for name, section in sections.items():
        if (path := folder / name).is_file():
            settings = json.loads(path.read_bytes())
            target = settings.get(section, {}) if section else settings
            target.update(overrides)
            path.write_text(json.dumps(settings, indent=2) + "\n")


def export_preprocessing(folder: Path, tokenizer: Any, target: Path) -> None:
    """The tokenizer, and the files of the processor that goes with the model's towers."""
    for name in _PROCESSOR_FILES:
        if (path := folder / _FOLDER / name).is_file():
            shutil.copyfile(path, target / name)
    _save_tokenizer(tokenizer, target)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if tokenizer is not None:
        # If the tokenizer's chat template had a .jinja file, the processor would load that file in
        # place of its own template.
        own_template = (folder / _PROCESSOR_TEMPLATE).is_file()
        tokenizer.save_pretrained(folder, save_jinja_files=not own_template)


def stored_description(folder: Path, config: Config) -> ModelDescription:
    stored, options = folder / _FOLDER, pinned_to_commit(folder, config.model)
    if options.trust_remote_code or not stored.is_dir():
        return describe(options, config.task)  # the model's code lives with its source
    has_tokenizer = (stored / "tokenizer_config.json").is_file()
    tokenizer = AutoTokenizer.from_pretrained(stored) if has_tokenizer else None
    model_config = AutoConfig.from_pretrained(stored)
    has_processor = any((stored / name).is_file() for name in _PROCESSOR_FILES)
    return ModelDescription(
        options, model_config, tokenizer, config.task, stored if has_processor else None
    )


def stored_model_config(folder: Path) -> dict[str, Any]:
    path = folder / _FOLDER / "config.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def pinned_to_commit(folder: Path, options: ModelConfig) -> ModelConfig:
    """The model's options, pinned to the commit that the run began from."""
    source = _source(folder)
    same = source and (source["name"], source["revision"]) == (options.name, options.revision)
    return replace(options, revision=source["commit"]) if same else options


def stored_commits(folder: Path) -> dict[str, str]:
    """The commits of the Hub datasets that the run began from."""
    return _source(folder).get("datasets", {})


def check_base(
    folder: Path, description: ModelDescription, is_unchanged: Callable[[], bool]
) -> None:
    """Checkpoints leave frozen weights out, so those must be the ones that the run trained over.

    `is_unchanged` is called for a run without source.json, which has only its checkpoint's digest.
    """
    options, source = description.options, _source(folder)
    problem = f"model.name={options.name} is no longer the model that {folder} was trained over."
    try:
        is_same = source["weights"] in (None, weights_digest(options)) if source else is_unchanged()
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder} was trained over model.name={options.name}, which cannot be read. If it "
            f"has moved, add model.name=ITS_PLACE. {folder / 'model'} does not need it.\n"
            f"{first_line(error)}"
        ) from error
    if not is_same and source:
        raise UserError(f"{problem} Put that one back; {folder / 'model'} does not need it.")
    if not is_same:
        raise UserError(f"{problem} Put that one back, with its config.json and its tokenizer.")


def _source(folder: Path) -> dict[str, Any]:
    path = folder / _FOLDER / _SOURCE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def stored_generation_config(folder: Path) -> Any:
    return GenerationConfig.from_pretrained(folder / _FOLDER)


def eos_ids(eos_token_id: int | list[int] | None) -> list[int]:
    """A generation config's `eos_token_id`, always as a list."""
    return [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []


def generation_config(description: ModelDescription, stop_ids: Sequence[int]) -> Any:
    options = description.options
    inherits = options.name and options.pretrained and not options.tokenizer
    if inherits and (path := model_file(options, "generation_config.json")):
        generation = GenerationConfig.from_pretrained(path.parent)
    else:
        generation = GenerationConfig.from_model_config(description.config)
    if options.pad_token:
        generation.pad_token_id = description.tokenizer.pad_token_id
    if options.eos_token:
        stop_ids = [*stop_ids, description.tokenizer.eos_token_id]
    stops = list(dict.fromkeys([*eos_ids(generation.eos_token_id), *stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    generation._from_model_config = False  # or generate() would take the model config's ids
    return generation
