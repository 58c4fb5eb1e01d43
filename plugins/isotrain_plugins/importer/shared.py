"""What the tools have in common and a table cannot say."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from isotrain_plugins.importer.keys import Keys, Values

# Isotrain reads these names of roles as they are.
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}


def set_batch(
    keys: Keys, ours: Values, devices: int | None, rows: int, context: int = 1, copies: int = 1
) -> None:
    """Turn `rows` for each copy of the model into a global batch.

    `context` is the context-parallel degree, and `copies` the data-parallel degree in the file.
    """
    split = (ours.get(f"parallel.{name}", 1) for name in ("tensor", "pipeline"))
    model_parallel_size = context * math.prod(degree for degree in split if isinstance(degree, int))
    if devices is None:
        devices = model_parallel_size * copies
        keys.note("--devices", f"this is the batch of {devices}. Give the number that you used.")
    elif devices % model_parallel_size:
        keys.refuse("--devices", f"this file needs a multiple of {model_parallel_size}.")
    ours["train.global_batch"] = rows * max(1, devices // model_parallel_size)
    if context > 1:
        ours["parallel.context"] = context
    if devices > 1:
        ours["cluster.devices"] = devices
    if ours.get("parallel.tensor", 1) != 1 and ours.get("parallel.zero") == 3:
        ours["parallel.zero"] = 2
        keys.note("parallel.zero", "it is 2, since a tensor split shards the weights already.")


def rows_per_step(keys: Keys, ours: Values, micro_key: str) -> int:
    ours["train.micro_batch"] = micro = keys.take(micro_key, PositiveInt)
    return int(micro * keys.take("gradient_accumulation_steps", PositiveInt, 1))


def set_betas(keys: Keys, ours: Values) -> None:
    betas = [keys.take("adam_beta1", float, 0.9), keys.take("adam_beta2", float, 0.999)]
    if betas != [0.9, 0.999]:
        ours["optimizer.betas"] = betas


def set_warmup(keys: Keys, ours: Values) -> None:
    """As in Trainer, `warmup_steps` below 1 is a ratio, and it overrides `warmup_ratio`."""
    steps, ratio = keys.take("warmup_steps", float), keys.take("warmup_ratio", float)
    if steps and steps >= 1:
        ours["schedule.warmup_steps"] = int(steps)
    elif share := steps or ratio:
        ours["schedule.warmup_ratio"] = share


def set_deepspeed(keys: Keys, ours: Values, key: str) -> None:
    if settings := keys.take(key, str | dict[str, Any]):
        ours["deepspeed_file" if isinstance(settings, str) else "deepspeed"] = settings


def set_targets(keys: Keys, ours: Values, key: str, targets: Sequence[str]) -> None:
    if outer := [name for name in targets if name in ("lm_head", "embed_tokens")]:
        keys.refuse(key, f"Isotrain puts no adapter on {outer[0]}. It can train that layer whole.")
    if list(targets) != ["*"]:
        ours["plugins.lora.targets"] = list(targets)


def check_roles(keys: Keys, key: str, role: str, names: Sequence[str]) -> None:
    for name in names:
        if name.lower() not in _ROLES.get(role, ()):
            keys.refuse(
                key, f"Isotrain does not read {name} as the role {role}. Rename it in the data."
            )


def check_fields(keys: Keys, key: str, role: str, content: str) -> None:
    if role not in ("role", "from") or content not in ("content", "value"):
        keys.refuse(key, 'a message needs "role" and "content", or "from" and "value".')


def check_no_split(keys: Keys, item: Values) -> None:
    if item.pop("split", "train") != "train":
        keys.refuse("split", "a file has no splits. Remove it; data.limit takes a file's start.")


def data_item(item: Values) -> Any:
    """An item of `data.train`, as short as it can be written."""
    columns = {
        key.removeprefix("columns."): column
        for key, column in item.items()
        if key.startswith("columns.")
    }
    columns = {field: column for field, column in columns.items() if field != column}
    rest = {key: value for key, value in item.items() if "." not in key}
    if columns:
        rest["columns"] = columns
    return rest if len(rest) > 1 else rest.get("path")


def lift_to_recipe(keys: Keys, key: str, item: Values, ours: Values) -> None:
    """Copy a data set's values for recipe-wide keys to the recipe. All data sets must agree."""
    for name, value in item.items():
        if name.startswith(("data.", "model.", "task.")) and ours.setdefault(name, value) != value:
            keys.refuse(key, f"a recipe has one {name}, and this data set needs another.")
