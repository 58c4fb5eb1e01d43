"""The task that gives each word a tag. Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, MicroBatch, Row, Run, Shape


@dataclass(frozen=True)
class Tag(Task):
    labels: list[str] | None = option(
        None, "The tags' names, which whole numbers count into. Default: the training data's."
    )
    column: int | None = option(
        None,
        "The tags' column in a CoNLL file, counted from 1. Default: the last, or UPOS in CoNLL-U.",
        minimum=1,
    )

    aligned = False
    goals: ClassVar = dict.fromkeys(("accuracy", "precision", "recall", "f1"), "max")

    def check(self, config: Config) -> list[str]:
        if self.labels is not None and len(set(self.labels)) < max(2, len(self.labels)):
            return ["task.labels needs two names or more, each given once."]
        if not find_spec("seqeval"):
            return ["task=tag scores entities with seqeval. Run: pip install --use-pep517 seqeval"]
        return []

    def surveyed(self, records: Iterator[dict[str, Any]]) -> Task:
        from isotrain_plugins.tag.words import names_in

        return self if self.labels else replace(self, labels=names_in(records))

    @property
    def names(self) -> list[str]:
        """`plan` reads no data, so it assumes two tags if none are given."""
        return self.labels or ["0", "1"]

    def model_class(self) -> Any:
        from transformers import AutoModelForTokenClassification

        return AutoModelForTokenClassification

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        model_config.id2label = dict(enumerate(self.names))
        model_config.label2id = {name: number for number, name in enumerate(self.names)}

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.tag.words import shapes_for

        return shapes_for(self.names)

    def records_in(self, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        from isotrain_plugins.tag.conll import sentences

        return sentences(lines, self.column)

    def describe_labels(self, row: Row) -> list[str]:
        return [" ".join(self.names[label] for label in row.labels if label >= 0)]

    def trial_row(self, row: Row) -> Row:
        return replace(row, labels=row.labels % 2)

    def loss(self, logits: Tensor, batch: MicroBatch, run: Run) -> dict[str, Any]:
        import torch.nn.functional as F

        from isotrain_plugins.tag.entities import entity_counts

        labels, predicted = batch.labels, logits.argmax(-1)
        sums = {
            "loss": F.cross_entropy(
                logits.float().flatten(0, 1), labels.flatten(), reduction="sum"
            ),
            "right": (predicted == labels).sum(),
        }
        if logits.requires_grad:  # Reading the tags would make a training step wait for the GPU.
            return sums
        return sums | entity_counts(labels.tolist(), predicted.tolist(), self.names)

    def metrics(self, sums: Mapping[str, Any], denominator: float) -> dict[str, float]:
        metrics = {"accuracy": sums["right"] / denominator}
        if "found" in sums:
            found, actual, predicted = sums["found"], sums["actual"], sums["predicted"]
            metrics["precision"], metrics["recall"] = (
                found / (predicted or 1),
                found / (actual or 1),
            )
            metrics["f1"] = 2 * found / (actual + predicted or 1)
        return metrics
