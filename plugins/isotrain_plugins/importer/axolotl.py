"""An axolotl file."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from isotrain_plugins.importer import shared
from isotrain_plugins.importer.keys import IDLE, Keys, Values
from isotrain_plugins.importer.table import load_table

_FILE = re.compile(r"^[./~]|\.(jsonl?|csv|tsv|parquet|txt|gz|zst)$")
_ROWS = re.compile(r".+\[\d*(:\d*)?\]")  # a slice of a parameter, such as `weight[:8]`


def translate(keys: Keys, ours: Values, devices: int | None) -> None:
    for key, target in (("datasets", "data.train"), ("test_datasets", "data.eval")):
        for number, values in enumerate(keys.take(key, list[dict[str, Any]], [])):
            table = load_table("templates", "axolotl_dataset")
            dataset = Keys(values, table, keys.report, f"{key}[{number}].")
            ours.setdefault(target, []).extend(_data_items(dataset, ours))
    dataset_template = ours.get("model.chat_template")
    keys.translate(ours)
    if dataset_template:  # A data set's own template wins.
        ours["model.chat_template"] = dataset_template

    rows = shared.rows_per_step(keys, ours, "micro_batch_size")
    batch_size = keys.take("batch_size", PositiveInt)
    if batch_size and "gradient_accumulation_steps" not in keys:
        rows *= max(1, batch_size // rows)
    context = keys.take("context_parallel_size", PositiveInt, 1)
    degrees = ("dp_shard_size", "dp_replicate_size", "ray_num_workers")
    copies = math.prod(keys.take(key, PositiveInt, 1) for key in degrees)
    shared.set_batch(keys, ours, devices, rows, context, copies)
    if ours["train.global_batch"] > ours["train.micro_batch"] and "task.name" not in ours:
        keys.note(
            "micro_batch_size",
            "axolotl averages the micro-batches' mean losses. Here every token of a step counts "
            "alike, so the losses differ a little.",
        )
    if ours.get("task.name") == "grpo":
        _grpo(keys, ours)
    shared.set_betas(keys, ours)
    shared.set_deepspeed(keys, ours, "deepspeed")
    _schedule(keys, ours)
    _trained_parameters(keys, ours)
    added = ("special_tokens.additional_special_tokens", "tokens")
    if tokens := [token for key in added for token in keys.take(key, list[str], [])]:
        ours["model.add_tokens"] = tokens


def _grpo(keys: Keys, ours: Values) -> None:
    """axolotl's batch counts completions, and its `sequence_len` limits the prompt."""
    completions, size = ours["train.global_batch"], keys.take("trl.num_generations", PositiveInt, 8)
    if completions % size:
        keys.refuse("trl.num_generations", f"it must divide a step's {completions} completions.")
    ours["train.global_batch"] = max(1, completions // size)
    longest = keys.take("trl.max_completion_length", PositiveInt, 512)
    ours["data.seq_len"] = keys.take("sequence_len", PositiveInt) + longest
    rewards = ours["task.reward_funcs"] = []
    for name in keys.take("trl.reward_funcs", list[str], []):
        module, _, function = name.rpartition(".")
        if all(map(str.isidentifier, name.split("."))) and module:
            rewards.append(f"{module.replace('.', '/')}.py:{function}")
        elif Path(name).is_dir():
            rewards.append(name)
        else:
            keys.refuse(
                "trl.reward_funcs", f"download the reward model {name}, and name its folder."
            )


def _schedule(keys: Keys, ours: Values) -> None:
    shared.set_warmup(keys, ours)
    if "warmup_steps" not in keys and "warmup_ratio" not in keys:
        ours["schedule.warmup_ratio"] = 0.03
        keys.note("warmup_steps", "axolotl's default warm-up ends by step 100, and ours does not.")
    elif ours.get("schedule.warmup_steps") == 1:
        ours["schedule.warmup_steps"] = 2  # as axolotl does
    elif "schedule.warmup_ratio" in ours and "warmup_ratio" in keys:
        keys.note("warmup_ratio", "axolotl rounds the steps down, and Isotrain up.")
    if keys.take("lr_scheduler", str) == "constant":  # Trainer's `constant` has no warm-up.
        ours.pop("schedule.warmup_steps", None)
        ours.pop("schedule.warmup_ratio", None)
    if "schedule.name" in ours:
        keys.drop("cosine_min_lr_ratio", IDLE)
    elif ratio := keys.take("cosine_min_lr_ratio", float):
        ours["schedule.min_lr"] = float(f"{ratio * keys.take('learning_rate', float, 0):.12g}")


def _trained_parameters(keys: Keys, ours: Values) -> None:
    names = keys.take("lora_target_modules", str | list[str], [])
    stacked = keys.take("lora_target_parameters", str | list[str], [])
    targets = [f"re:{names}"] if isinstance(names, str) else names
    if keys.take("lora_target_linear", bool):
        targets = ["*"]
    if "plugins.lora.enabled" not in ours:
        for key in ("lora_target_modules", "lora_target_parameters", "lora_target_linear"):
            keys.drop(key, IDLE)
    elif "plugins.lora.adapter" in ours:  # A stored adapter brings its own rank and alpha.
        ours.pop("plugins.lora.rank", None)
        ours.pop("plugins.lora.alpha", None)
    elif not targets and not stacked:
        keys.refuse("adapter", "name the layers, with lora_target_modules or lora_target_linear.")
    else:
        stacked = [stacked] if isinstance(stacked, str) else stacked
        shared.set_targets(keys, ours, "lora_target_modules", [*targets, *stacked])
        if stacked and "plugins.lora.rank" in ours:
            ours["plugins.lora.expert_rank"] = ours["plugins.lora.rank"]

    if patterns := keys.take("unfrozen_parameters", list[str], []):
        if any(map(_ROWS.fullmatch, patterns)):
            keys.refuse("unfrozen_parameters", "Isotrain freezes whole parameters, not rows.")
        # axolotl takes each dot literally, unless a plus follows, and matches from the start.
        expressions = (re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        ours["model.freeze"] = ["*", *(f"!re:({expression}).*" for expression in expressions)]
    text_only = isinstance(names, str) and not re.search("vis|tower|projector", names)
    processor, frozen = keys.take("processor_type", str), keys.take("freeze_mm_modules", bool)
    if processor and not frozen and not text_only:
        ours["model.train_towers"] = True


def _data_items(keys: Keys, ours: Values) -> list[Any]:
    item: Values = {}
    keys.translate(item)
    if "type.format" in keys:
        _custom_format(keys, item)
    _check_messages(keys)
    if item.pop("kind", None) == "pairs":
        item["columns.conversations"] = item.pop("columns.messages", "messages")
    shared.lift_to_recipe(keys, "type", item, ours)

    path, files = keys.take("path", str, ""), keys.take("data_files", str | list[str], [])
    files = [files] if isinstance(files, str) else files
    paths = [path]
    if not path or "://" in path:
        keys.refuse("path", "give a file, a folder or a Hub data set. Download others first.")
    elif path in ("json", "csv", "parquet", "text") or (files and Path(path).is_dir()):
        paths = files  # axolotl finds these from the working directory too.
    elif not (_FILE.search(path) or Path(path).exists()):
        paths = [f"hf:{path}"]
        if files:
            item["data_files"] = files
        item.pop("format", None)
    if paths[:1] != [f"hf:{path}"] and not (Path(path) / "dataset_dict.json").is_file():
        shared.check_no_split(keys, item)
    keys.finish()
    return [shared.data_item({"path": source} | item) for source in paths]


def _custom_format(keys: Keys, item: Values) -> None:
    """Each prompt format starts with the system prompt, in axolotl's `system_format`."""
    system = keys.take("type.system_prompt", str, "")
    opening = keys.take("type.system_format", str, "{system}")
    with_input = keys.take("type.format", str)
    turns = dict.fromkeys([with_input, keys.take("type.no_input_format", str, with_input)])
    openings = [opening] if "type.field_system" in keys else []
    openings.append(opening.replace("{system}", system) if system else "")
    formats = (start + turn for start in openings for turn in turns)
    item["data.prompt_format"] = [text.replace("{{", "{").replace("}}", "}") for text in formats]


def _check_messages(keys: Keys) -> None:
    key = "message_property_mappings"
    fields = keys.take(key, dict[str, str], {})
    role = keys.take("message_field_role", str, fields.pop("role", "role"))
    content = keys.take("message_field_content", str, fields.pop("content", "content"))
    shared.check_fields(keys, key, role, content)
    if any(field != column for field, column in fields.items()):
        keys.refuse(key, "Isotrain hands a message's other fields on under their own names.")
    for role, names in keys.take("roles", dict[str, list[str]], {}).items():
        shared.check_roles(keys, "roles", role, names)
