"""Going on from a classifier: which stored row of its last layer each class starts from."""

from typing import Any

from torch import nn

from isotrain.model.skeleton import task_head


def class_parameters(model: Any) -> list[str]:
    """The names of those that have a row for each class."""
    layers = [
        (f"{outer}.{name}".rstrip("."), layer)
        for outer, part in task_head(model).items()
        for name, layer in part.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    ]
    return [f"{name}.{own}" for name, layer in layers[-1:] for own, _ in layer.named_parameters()]


def stored_rows(names: list[str], stored_config: dict[str, Any], count: int) -> list[int | None]:
    """For each of these classes its stored row, of `count`, or None if it is new."""
    keys, named = list(map(_key, names)), stored_config.get("id2label") or {}
    stored = [str(named.get(str(row), row)) for row in range(count)]
    # Whole numbers count into the stored classes, and a lone output is a score under any name.
    if len(names) == count and (count == 1 or keys == list(map(str, range(count)))):
        return list(range(count))
    rows = {_key(name): row for row, name in enumerate(stored)} if count > 1 else {}
    exact = {name: row for row, name in enumerate(stored) if count > 1}
    return [exact.get(name, rows.get(key)) for name, key in zip(names, keys, strict=True)]


def _key(name: str) -> str:
    return name.casefold().removeprefix("label_")
