"""Digests that identify a model by its files."""

import hashlib
import json
from collections.abc import Callable

from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import ModelDescription
from isotrain.model.hub import model_file, weight_files
from isotrain.support.digests import files_digest


def model_digest(
    description: ModelDescription, of_weights: Callable[[ModelConfig], str] | None = None
) -> str:
    """Hashes the files, not what transformers makes of them, so an upgrade changes no digest."""
    options, tokenizer = description.options, description.tokenizer
    stored: dict[str, object] = {"model_type": description.config.model_type}
    if tokenizer is not None and (options.tokenizer or options.chat_template):
        template = options.chat_template
        if template:  # The option may only name the template, so its text is hashed.
            template = tokenizer.chat_template
        stored["tokenizer"] = [tokenizer.get_vocab(), template]
    if options.name and (path := model_file(options, "config.json")):
        stored["config"] = json.loads(path.read_bytes())
    if options.pretrained:
        stored["weights"] = (of_weights or weights_digest)(options)
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def weights_digest(options: ModelConfig) -> str:
    """A digest of every byte of the weights."""
    return files_digest(weight_files(options))
