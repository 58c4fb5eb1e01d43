"""Maps a run's classes to the rows of a pretrained classifier's last layer."""

from typing import Any

from torch import nn

from isotrain.model.skeleton import task_head


def class_parameters(model: Any) -> list[str]:
    """The names of the classifier's parameters that have a row for each class."""
    layers = [
        (f"{outer}.{name}".rstrip("."), layer)
        for outer, part in task_head(model).items()
        for name, layer in part.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    ]
    if not layers:
        return []
    name, layer = layers[-1]
    return [f"{name}.{leaf}" for leaf, _ in layer.named_parameters()]


def stored_rows(names: list[str], stored_config: dict[str, Any], count: int) -> list[int | None]:
    """Each class's row among the `count` stored rows, or None for a new class."""
    keys, id2label = list(map(_key, names)), stored_config.get("id2label") or {}
    stored = [str(id2label.get(str(row), row)) for row in range(count)]
    # Classes named 0, 1, 2... index the stored rows. A single output is a score, under any name.
    if len(names) == count and (count == 1 or keys == list(map(str, range(count)))):
        return list(range(count))
    if count <= 1:
        return [None for _ in names]
    by_name = {name: row for row, name in enumerate(stored)}
    by_key = {_key(name): row for row, name in enumerate(stored)}
    return [by_name.get(name, by_key.get(_key(name))) for name in names]


def _key(name: str) -> str:
    return name.casefold().removeprefix("label_")
