"""Keys that occur in a config.yaml of Isotrain 0.1, and no longer exist."""

from typing import Any

from isotrain.config.validate import show

# The advice for a recipe that still sets one of these keys.
GONE = {
    "data.task": "Use task=NAME.",
    "model.rules": "Remove it. A stored run goes on by itself, under today's rules.",
    "run.formerly": "Remove it. A layout no longer changes the default folder.",
}
_SECTIONS = ("model", "data", "train", "optimizer", "schedule", "parallel", "checkpoint", "run")


def is_former(values: Any) -> bool:
    """Whether these are a run's saved values from 0.1, which always named `data.task`."""
    if not isinstance(values, dict):
        return False
    saved = all(isinstance(values.get(name), dict) for name in _SECTIONS)
    return saved and "deepspeed_file" in values and "task" in values["data"]


def had_first_rules(values: Any) -> bool:
    return is_former(values) and show(values["model"].get("rules", 1)) == "1"


def without_former_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the saved values of a 0.1 run. Any other values come back as they are."""
    if not is_former(values):
        return values
    result = values | {"task": {"name": values["data"]["task"]} | values.get("task", {})}
    for former_key in GONE:
        section, name = former_key.split(".")
        result[section] = {key: value for key, value in values[section].items() if key != name}
    if show(values.get("eval", {}).get("max_tokens")) == "128":  # 0.1's default, which cut replies
        result["eval"] = values["eval"] | {"max_tokens": None}
    return result
