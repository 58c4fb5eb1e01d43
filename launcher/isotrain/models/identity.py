"""Tells one model's files from another's."""

import hashlib
import json

from isotrain.models.description import ModelDescription
from isotrain.models.hub import model_file, weight_files
from isotrain.models.pretrained import weights_digest


def model_digest(description: ModelDescription) -> str:
    """Of what is stored, not of what transformers makes of it, so that an upgrade keeps it."""
    options, tokenizer = description.options, description.tokenizer
    stored: dict[str, object] = {"model_type": description.config.model_type}
    if tokenizer is not None and (options.tokenizer or options.chat_template):
        stored["tokenizer"] = [
            tokenizer.get_vocab(),
            options.chat_template and tokenizer.chat_template,
        ]
    if options.name and (path := model_file(options, "config.json")):
        stored["config"] = json.loads(path.read_bytes())
    if options.pretrained:
        stored["weights"] = weights_digest(weight_files(options))
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
