"""A LLaMA-Factory file, in the usual form or in that of its v1 trainer."""

import json
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from isotrain import UserError, read_settings
from isotrain_plugins.importer import shared
from isotrain_plugins.importer.keys import IDLE, Keys, Values
from isotrain_plugins.importer.table import load_table

_SPEAKERS = {"user": "user", "assistant": "assistant", "system": "system"}
_SPEAKERS |= {"observation": "tool", "function": "assistant"}
_TOWER_PARTS = ("vision_tower", "multi_modal_projector")


def translate(keys: Keys, ours: Values, devices: int | None) -> None:
    folder = keys.take("dataset_dir", str)
    for key, target in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        for name in keys.take_list(key):
            if (entry := _entry(keys, key, folder, name)) is not None:
                dataset = Keys(entry, load_table("llama_factory_dataset"), keys.report, f"{name}.")
                item = _data_item(dataset, Path(folder), keys.take("stage", str), ours)
                ours.setdefault(target, []).append(item)
    if Path(keys.take("media_dir", str, folder)) != Path(folder):
        keys.refuse(
            "media_dir", "Isotrain finds an image from the folder of the file that names it."
        )
    keys.translate(ours)

    rows = shared.rows_per_step(keys, ours, "per_device_train_batch_size")
    context = keys.take("context_parallel_size", PositiveInt, 1)
    copies = keys.take("ray_num_workers", PositiveInt, 1)
    shared.set_batch(keys, ours, devices, rows, context, copies)
    shared.set_betas(keys, ours)
    shared.set_deepspeed(keys, ours, "deepspeed")
    if keys.take("lr_scheduler_type", str) == "constant":  # Trainer's `constant` has no warm-up.
        keys.drop("warmup_steps", IDLE)
        keys.drop("warmup_ratio", IDLE)
    else:
        shared.set_warmup(keys, ours)
    _lora(keys, ours, "lora_target")
    frozen = {keys.take(f"freeze_{part}", bool, True) for part in _TOWER_PARTS}
    if len(frozen) > 1:
        keys.refuse("freeze_vision_tower", "a tower and its projector train together, or neither.")
    elif frozen == {False}:
        ours["model.train_towers"] = True
    added = ("add_tokens", "add_special_tokens")
    if tokens := [token for key in added for token in keys.take_list(key)]:
        ours["model.add_tokens"] = tokens


def _lora(keys: Keys, ours: Values, key: str) -> None:
    if "plugins.lora.enabled" not in ours:
        keys.drop(key, IDLE)
    elif (targets := keys.take_list(key)) and "plugins.lora.adapter" not in ours:
        shared.set_targets(keys, ours, key, ["*"] if targets == ["all"] else targets)
    if "plugins.lora.adapter" in ours:  # A stored adapter brings its own rank and alpha.
        ours.pop("plugins.lora.rank", None)
        ours.pop("plugins.lora.alpha", None)


def _entry(keys: Keys, key: str, folder: str, name: str) -> Values | None:
    """What dataset_info.json says of a data set."""
    if folder == "ONLINE":
        return {"hf_hub_url": name}
    if folder.startswith("REMOTE:"):
        keys.refuse("dataset_dir", "import uses no network. Download that folder, and name it.")
        return None
    path = Path(folder) / "dataset_info.json"
    try:
        listed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path}, which describes the data sets, cannot be read: "
            f"{getattr(error, 'strerror', None) or error}. "
            "Run this where you run LLaMA-Factory, or set dataset_dir."
        ) from None
    if isinstance(listed, dict) and isinstance(entry := listed.get(name), dict):
        return entry
    keys.refuse(key, f"{path} does not describe {name}.")
    return None


def _data_item(keys: Keys, folder: Path, stage: str, ours: Values) -> Any:
    item: Values = {}
    if hub := keys.take("hf_hub_url", str):
        item["path"] = f"hf:{hub}"
        keys.drop("file_name", IDLE)
    elif file := keys.take("file_name", str):
        item["path"] = str(folder / file)
    else:
        keys.refuse("file_name", "give a file, or a data set on Hugging Face's Hub.")
    keys.translate(item)
    if not hub:
        shared.check_no_split(keys, item)
    is_alpaca = keys.take("formatting", str, "alpaca") == "alpaca"
    if stage == "pt":
        item["columns.text"] = item.pop("columns.instruction", "instruction")
    elif is_alpaca and stage != "sft":
        keys.refuse("formatting", f"for stage {stage}, Isotrain needs the prompts as messages.")
    elif is_alpaca:
        ours["data.input_separator"] = "\n"
    elif stage in ("dpo", "rm") and "columns.messages" in item:
        item["columns.conversations"] = item.pop("columns.messages")
    elif item.get("columns.messages") == "conversations":
        del item["columns.messages"]
    tags = (keys.take(f"tags.{name}_tag", str, name) for name in ("role", "content"))
    shared.check_fields(keys, "tags", *tags)
    for speaker, role in _SPEAKERS.items():
        shared.check_roles(keys, "tags", role, [keys.take(f"tags.{speaker}_tag", str, role)])
    keys.finish()
    return shared.data_item(item)


def translate_v1(keys: Keys, ours: Values, devices: int | None) -> None:
    for key, target in (("train_dataset", "data.train"), ("eval_dataset", "data.eval")):
        for name, entry in _v1_entries(keys, key).items():
            table = load_table("llama_factory_v1_dataset")
            dataset, item = Keys(entry, table, keys.report, f"{name}."), dict[str, Any]()
            local = dataset.take("source", str) == "local"
            path = dataset.take("path", str, "")
            item["path"] = path if local else f"hf:{path}"
            dataset.translate(item)
            dataset.finish()
            shared.lift_to_recipe(dataset, "converter", item, ours)
            ours.setdefault(target, []).append(shared.data_item(item))
    keys.translate(ours)
    rows = shared.rows_per_step(keys, ours, "micro_batch_size")
    shared.set_batch(keys, ours, devices, rows, keys.take("cp_size", PositiveInt, 1))
    if global_batch := keys.take("global_batch_size", PositiveInt):
        ours["train.global_batch"] = global_batch
    shared.set_deepspeed(keys, ours, "dist_config.config_file")
    _lora(keys, ours, "peft_config.target_modules")


def _v1_entries(keys: Keys, key: str) -> dict[str, Values]:
    name = keys.take(key, str, "")
    if not name:
        return {}
    if not name.endswith(".yaml"):
        return {key: {"path": name, "source": "local" if Path(name).exists() else ""}}
    entries = read_settings(Path(name))
    if not all(isinstance(entry, dict) for entry in entries.values()):
        raise UserError(f"{name} must give each data set a name, and keys such as `path` under it.")
    return entries
