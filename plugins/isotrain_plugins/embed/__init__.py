"""The task that learns a vector for each text. Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from isotrain import Mark, Task, UserError, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, MicroBatch, Row, Run, Shape

Pooling = Literal["mean", "cls", "lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"]
RANKING_METRICS = ("recall@1", "recall@10", "mrr@10", "ndcg@10")


@dataclass(frozen=True)
class Embed(Task):
    """An option that is unset comes from the base's sentence-transformers files, if it has any."""

    scale: float = option(20.0, "What the cosines are multiplied by: 1 / temperature.", above=0)
    dimensions: list[int] = option(
        [], "Matryoshka: also train the vectors' first numbers alone, for each of these counts."
    )
    pooling: Pooling | None = option(
        None, "Default: the base's, or else `mean` for an encoder and `lasttoken` for a decoder."
    )
    normalize: bool | None = option(
        None, "Whether the export gives vectors of length 1. Default: as the base, or else true."
    )
    prompts: dict[str, str] = option(
        {}, "What goes before a `query` and before a `document`. Default: the base's."
    )
    default_prompt: str | None = option(
        None, "The name of the prompt for pairs with a score. Default: the base's, or none."
    )
    pool_prompt: bool | None = option(
        None, "Whether the prompt's tokens are pooled too. Default: as the base, or else true."
    )
    lower_case: bool | None = option(None, "Whether texts are lowercased. Default: as the base.")
    max_negatives: int | None = option(
        None, "Take only this many of a record's hard negatives. Default: all.", minimum=0
    )
    texts: int | None = option(
        None,
        "The texts of one record that memory is planned for. Default: the training data's most.",
        minimum=2,
        mark=Mark.NEITHER,
    )

    aligned = False
    goals: ClassVar = dict.fromkeys(("accuracy", "spearman", *RANKING_METRICS), "max")

    @property
    def examples_per_row(self) -> int:  # type: ignore[override]
        return self.texts or 2

    def check(self, config: Config) -> list[str]:
        problems = []
        if config.data.prefix:
            problems.append(
                "data.prefix would not reach the exported model. Use task.prompts.query or "
                "task.prompts.document."
            )
        if min(self.dimensions, default=1) < 1:
            problems.append("task.dimensions must be 1 or more.")
        return problems

    def completed(self, config: Config, model_file: Callable[[str], Path | None]) -> Config:
        from isotrain_plugins.embed.settings import with_settings_of_base

        return with_settings_of_base(self, config, model_file)

    def surveyed(self, records: Iterator[dict[str, Any]]) -> Task:
        from isotrain_plugins.embed.shapes import survey

        most = survey(records, self.max_negatives)
        return self if self.texts else replace(self, texts=most)

    def model_class(self) -> Any:
        from transformers import AutoModel

        return AutoModel

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        if max(self.dimensions, default=0) > (width := model_config.get_text_config().hidden_size):
            raise UserError(f"task.dimensions must be at most {width}, the model's width.")

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.embed.shapes import shapes_for

        return shapes_for(self)

    def describe_labels(self, row: Row) -> list[str]:
        from isotrain_plugins.embed.shapes import Role, marks_in

        return [
            f"score {marks.score:g}" if marks.role == Role.SCORED else Role(marks.role).name.lower()
            for marks in marks_in(row.values)
        ]

    def trial_row(self, row: Row) -> Row:
        from isotrain_plugins.embed.shapes import Marks

        return replace(row, labels=row.labels[:1], values=tuple(Marks(0, 0, 0)))

    def logits(self, forward: Callable[..., Any], batch: MicroBatch) -> Tensor:
        from isotrain_plugins.embed.pooling import pooled
        from isotrain_plugins.embed.shapes import marks_in

        states = forward(**batch.inputs, use_cache=False).last_hidden_state
        skipped = [marks.prompt_length for marks in marks_in(batch.values)]
        return pooled(states, batch.inputs["attention_mask"], self.pooling or "mean", skipped)

    def loss_from_batch(self, outputs: Tensor, rows: Sequence[Row]) -> dict[str, Tensor]:
        from isotrain_plugins.embed.losses import batch_sums

        return batch_sums(outputs, rows, self.scale, self.dimensions)

    def sums_over_set(self, outputs: Tensor, rows: Sequence[Row]) -> dict[str, Any]:
        from isotrain_plugins.embed.retrieval import set_sums

        return set_sums(outputs, rows)

    def denominator(self, rows: int, tokens: int) -> float:
        return rows

    def metrics(self, sums: Mapping[str, Any], denominator: float) -> dict[str, float]:
        """Each sum comes with its own count, since a run may mix both kinds of pairs."""
        return {name: (total / count).item() for name, (total, count) in sums.items() if count}

    def export(self, folder: Path, run: Run) -> None:
        from isotrain_plugins.embed.settings import write_settings

        write_settings(self, folder, run)
