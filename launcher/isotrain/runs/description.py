"""The model's config and tokenizer, kept with the run so that it opens without their source."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from isotrain.config.sections.model import ModelConfig
from isotrain.models.description import ModelDescription, describe
from isotrain.models.pretrained import model_file

_FOLDER = "description"


def store_description(folder: Path, description: ModelDescription, stop_ids: Sequence[int]) -> None:
    staging = folder / f".{_FOLDER}"
    shutil.rmtree(staging, ignore_errors=True)
    description.config.save_pretrained(staging)
    _generation_config(description, stop_ids).to_json_file(staging / "generation_config.json")
    if description.tokenizer is not None:
        description.tokenizer.save_pretrained(staging)
    shutil.rmtree(folder / _FOLDER, ignore_errors=True)
    staging.rename(folder / _FOLDER)


def stored_description(folder: Path, options: ModelConfig) -> ModelDescription:
    stored = folder / _FOLDER
    if options.trust_remote_code or not stored.is_dir():
        return describe(options)  # the model's code lives with its source
    has_tokenizer = (stored / "tokenizer_config.json").is_file()
    tokenizer = AutoTokenizer.from_pretrained(stored) if has_tokenizer else None
    return ModelDescription(options, AutoConfig.from_pretrained(stored), tokenizer)


def stored_generation_config(folder: Path) -> Any:
    return GenerationConfig.from_pretrained(folder / _FOLDER)


def _generation_config(description: ModelDescription, stop_ids: Sequence[int]) -> Any:
    options = description.options
    inherits = options.name and options.pretrained and not options.tokenizer
    if inherits and (path := model_file(options, "generation_config.json")):
        generation = GenerationConfig.from_pretrained(path.parent)
    else:
        generation = GenerationConfig.from_model_config(description.config)
    own = generation.eos_token_id
    stops = list(dict.fromkeys([*([own] if isinstance(own, int) else own or []), *stop_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    generation._from_model_config = False  # or generate() would take the model config's ids
    return generation
