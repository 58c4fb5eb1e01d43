"""The lines of a model card that load an adapter over its base, to give the trained model."""

from typing import Any

from isotrain.model.config_overrides import ROPE_KEYS
from isotrain.runtime.run import Run


def loading_code(run: Run, folder: str) -> str:
    """An adapter holds neither the labels nor the overrides of its base's config."""
    description, text = run.description, run.description.config.get_text_config()
    settings = _resolved(description.options.config, description.config.to_dict())
    if not run.task.generates:
        settings |= {key: getattr(description.config, key) for key in ("id2label", "label2id")}
        settings["ignore_mismatched_sizes"] = True  # The adapter brings the head.
        settings["problem_type"] = description.config.problem_type
    if description.options.trust_remote_code:
        settings["trust_remote_code"] = True
    lines = [
        "import peft, transformers\n",
        f"folder = {folder!r}  # from the folder of this card",
        "config = peft.PeftConfig.from_pretrained(folder)",
        f"base = transformers.{description.auto_class.__name__}.from_pretrained(",
        "    config.base_model_name_or_path,",
        "    revision=config.revision,",
        *(f"    {key}={value!r}," for key, value in settings.items()),
        ")",
    ]
    if run.new_token_ids:
        lines.append(f"base.resize_token_embeddings({text.vocab_size})")
    if not run.task.generates:
        lines.append(f"base.config.get_text_config().pad_token_id = {text.pad_token_id!r}")
    return "\n".join([*lines, "model = peft.PeftModel.from_pretrained(base, folder)\n"])


def _resolved(overrides: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """What the overrides came to. The vocabulary grows only after the base has been read."""
    keys = ("rope_parameters" if key in ROPE_KEYS else key for key in overrides)
    return {
        key: _resolved(overrides[key], values[key]) if key.endswith("_config") else values[key]
        for key in keys
        if key in values and key not in ("vocab_size", "model_type")
    }
