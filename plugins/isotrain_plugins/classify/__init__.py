"""The task that gives a text one label, several labels or a number. Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, MicroBatch, Row, Run, Shape

_PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
    "binary": "multi_label_classification",
}


@dataclass(frozen=True)
class Classify(Task):
    problem: Literal["auto", "single", "multi", "number", "binary"] = option(
        "auto",
        "`auto` is `multi` for lists of labels, and `number` where some have a fraction. "
        "`binary` has one output for yes or no, as a reranker does.",
    )
    labels: list[str] | None = option(
        None, "The names, which whole numbers count into. Default: the training data's, sorted."
    )
    flags: bool | None = option(
        None, "Whether a list has a value for each label. Default: if every list can be that."
    )
    separator: str | None = option(None, "What parts several labels in one text, such as `|`.")
    decimal: Literal["auto", "point", "comma"] = option(
        "auto", "The mark that begins a number's fraction. `auto` refuses what has two readings."
    )

    aligned = False
    goals: ClassVar = {"accuracy": "max", "f1": "max", "mae": "min"}

    def check(self, config: Config) -> list[str]:
        if self.labels is not None and self.problem in ("number", "binary"):
            return [f"task.problem={self.problem} has no labels. Remove task.labels."]
        labels = self.labels
        if labels is not None and (len(labels) < 2 or len(set(labels)) < len(labels)):
            return ["task.labels needs two names or more, each given once."]
        if (self.flags or self.separator) and self.problem in ("single", "number", "binary"):
            return [f"task.flags and task.separator are for lists, and not for {self.problem}."]
        return []

    def surveyed(self, records: Iterator[dict[str, Any]]) -> Task:
        from isotrain_plugins.classify.survey import survey

        if self.problem == "binary" or (self.labels and self.problem == "single"):
            return self
        return survey(self, records)

    @property
    def names(self) -> list[str]:
        """The head's outputs. `plan` reads no data, so it assumes two labels if none are given."""
        if self.problem in ("number", "binary"):
            return ["number" if self.problem == "number" else "yes"]
        return self.labels or ["0", "1"]

    def model_class(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        model_config.id2label = dict(enumerate(self.names))
        model_config.label2id = {name: number for number, name in enumerate(self.names)}
        model_config.problem_type = _PROBLEM_TYPES.get(self.problem)
        # A decoder's head reads the last token before the padding.
        model_config.get_text_config().pad_token_id = pad_id

    def shapes(self) -> Sequence[Shape]:
        from isotrain import Shape
        from isotrain_plugins.classify.labels import COLUMNS, PAIRS, Reader

        shapes = []
        for name in COLUMNS:
            encode = Reader(self, ("text", "text_pair"), name).encode
            shapes.append(Shape("labelled text", ("text", name), encode, ("text_pair",)))
        for pair, name in product(PAIRS, ("label", "score")):
            shapes.append(Shape("labelled pair", (*pair, name), Reader(self, pair, name).encode))
        return shapes

    def describe_labels(self, row: Row) -> list[str]:
        if self.problem in ("number", "binary"):
            return [f"{row.values[0]:g}"]
        if self.problem != "multi":
            return [self.names[int(row.values[0])]]
        chances = zip(self.names, row.values, strict=True)
        shown = [name if p == 1 else f"{name} ({p:g})" for name, p in chances if p]
        return [", ".join(shown) or "(none)"]

    def trial_row(self, row: Row) -> Row:
        count = len(self.names) if self.problem == "multi" else 1
        labels = (row.labels[:1] % 2).repeat(count)
        if self.problem in ("multi", "number", "binary"):
            labels = labels.astype("float32")
        return replace(row, labels=labels, values=(0.0,) * count)

    def loss(self, logits: Tensor, batch: MicroBatch, run: Run) -> dict[str, Tensor]:
        import torch
        import torch.nn.functional as F

        logits = logits.float()
        values = torch.tensor(batch.values).view(len(logits), -1).to(run.device, non_blocking=True)
        if self.problem == "number":
            errors = logits - values
            return {"loss": errors.square().sum(), "mae": errors.abs().sum()}
        if self.problem in ("multi", "binary"):
            losses = F.binary_cross_entropy_with_logits(logits, values, reduction="none").mean(1)
            actual, predicted = values > 0.5, logits > 0
        else:
            losses = F.cross_entropy(logits, values[:, 0].long(), reduction="none")
            classes = torch.arange(logits.shape[1], device=logits.device)
            actual, predicted = classes == values, classes == logits.argmax(1, keepdim=True)
        return {
            "loss": losses.sum(),
            "right": (actual == predicted).all(1).sum(),
            "found": (actual & predicted).sum(0),
            "named": actual.sum(0) + predicted.sum(0),
        }

    def metrics(self, sums: Mapping[str, Any], denominator: float) -> dict[str, float]:
        if self.problem == "number":
            return super().metrics(sums, denominator)
        # Macro F1, over the labels that occur in the data or in the predictions.
        f1 = (2 * sums["found"] / sums["named"]).nanmean().nan_to_num().item()
        return {"accuracy": sums["right"] / denominator, "f1": f1}
