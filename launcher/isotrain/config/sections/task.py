"""The base class of the `task` group. Loading a task must import no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from isotrain.config.options import Member, option
from isotrain.support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """How likely the model finds a micro-batch's examples.

    Each tensor is in fp64, of shape (rows, examples per row).
    """

    log_probs: Tensor  # summed over an example's targets
    lengths: Tensor  # the number of targets in each example
    reference: Tensor  # the log_probs of the untrained model; 0 unless the task `needs_reference`
    values: Tensor  # the rows' `values`, one in each column
    baseline: float  # the global batch's mean of log_probs - reference, over its `baseline_row`s


@dataclass(frozen=True)
class TokenScores:
    """How likely the model finds each token of a micro-batch's rows. Each tensor is in fp64."""

    log_probs: Tensor  # (rows, tokens), at the task's `logit_temperature`; 0 where not labelled
    mask: Tensor  # (rows, tokens), 1 where a token is labelled
    token_values: Tensor  # (rows, tokens, values for each), from the rows' `token_values`
    values: Tensor  # (rows, values for each), from the rows' `values`


@dataclass(frozen=True)
class Task(Member):
    """A subclass is a frozen dataclass, whose fields become `task.*`.

    The defaults are those of next-token prediction with a decoder.
    """

    name: str = option("auto", "What to learn.")

    # Whether a row's labels line up with its tokens, so that each position predicts the next label.
    # If not, the labels have a length of their own, and a row is masked and holds one example.
    aligned: ClassVar[bool] = True
    # Whether its model reads a source with an encoder, and writes a target with a decoder.
    encoder_decoder: ClassVar[bool] = False
    # Whether each row is made from a text as it is read, by hiding parts of it. See `noise`.
    corrupts: ClassVar[bool] = False
    # How many examples each record gives, such as 2 for a preference pair. No layout separates
    # them, and `data.seq_len` limits each. In a micro-batch each is a sequence, in their order.
    # With `loss_from_batch` a record may give any number, and memory is planned for this many.
    examples_per_row: ClassVar[int] = 1
    # Whether `loss_from_scores` compares with the untrained model. Its scores are computed before
    # the first step and kept in the checkpoints, so no second model is held.
    needs_reference: ClassVar[bool] = False
    # Whether the model's own dropout stays on where `model.config` does not set it.
    keeps_dropout: ClassVar[bool] = True
    # Whether a chat may have images. Its shapes must then keep each `Row`'s `images`.
    takes_images: ClassVar[bool] = False
    # For each of its `metrics`, "min" or "max": which is better. Plugins may judge by this.
    goals: ClassVar[Mapping[str, str]] = {}

    def settled(self, model_config: Any, starts_with_text: Callable[[], bool]) -> Task:
        """The task to run on this model. A UserError refuses the model."""
        if getattr(model_config, "is_encoder_decoder", False):
            needed = "a decoder" if self.aligned else "an encoder or a decoder alone"
            raise UserError(
                f"task={self.name} needs {needed}, and this model is an encoder-decoder. "
                "Use task=seq2seq or task=span_corruption."
            )
        return self

    def completed(self, config: Any, model_file: Callable[[str], Path | None]) -> Any:
        """The `Config`, with what follows from the model's own files. A missing file gives None."""
        return config

    def surveyed(self, records: Iterator[dict[str, Any]]) -> Task:
        """The task, with the options that follow from the training records filled in.

        The records are as the task's shapes get them. Files are read only if `records` is iterated.
        """
        return self

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        """Change the model's config, such as its labels. Batches are padded with `pad_id`."""

    def model_class(self) -> Any:
        """One of transformers' auto classes. None means the causal language model's class."""
        return None

    @property
    def generates(self) -> bool:
        """Whether its labels are tokens, so that its model can answer a prompt."""
        return self.aligned or self.encoder_decoder

    def shapes(self) -> Sequence[Any]:
        """The `Shape`s that the task reads in place of the built-in ones, if any."""
        return ()

    def records_in(self, lines: Iterator[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """The records of a plain text file, each with its line number, for the task's shapes."""
        raise NotImplementedError(f"{type(self).__name__} has no records_in method")

    def noise(self, data: Any, tokenizer: Any, frame: tuple[list[int], list[int]]) -> Any:
        """What a task that `corrupts` does to a text. None means T5's span corruption.

        `frame` has the special tokens before and after an input. docs/tasks.md lists the
        methods of the dataclass to return.
        """
        return None

    def describe_labels(self, row: Any) -> list[str] | None:
        """What `isotrain data` shows as each example's target, if the `Row`'s are not tokens."""
        return None

    def export(self, folder: Path, run: Any) -> None:
        """Add files to an exported model's folder. The tokenizer is saved afterwards."""

    def check_shape(self, shape: Any, file: str) -> None:
        """Raise a UserError if the task cannot train on a file of this `Shape`."""

    def check_example(self, example: Any) -> None:
        """Raise a UserError if the task cannot train on this `Row`."""

    def trial_row(self, row: Any) -> Any:
        """Give a made-up `Row`, whose labels are its tokens, the form of this task's rows.

        The launch checks give its labels to the model's own loss.
        """
        return row

    def targets(self, labels: Any) -> Any:
        """The labels that the loss can count, of one row or of several."""
        return labels[..., 1:] if self.aligned else labels

    def logits(self, forward: Callable[..., Any], batch: Any) -> Tensor:
        """Run the model on a `MicroBatch`. All ranks do, even those whose batch has no rows."""
        return forward(**batch.inputs, use_cache=False).logits

    def loss(self, logits: Tensor, batch: Any, run: Any) -> Mapping[str, Tensor]:
        """Sums over a `MicroBatch`: the loss under "loss", and whatever `metrics` needs.

        Without an override, the loss is the targets' cross-entropy, which is taken in chunks.
        """
        raise NotImplementedError(f"{type(self).__name__} has no loss method")

    def loss_from_scores(self, scores: Scores) -> Mapping[str, Tensor]:
        """In place of `loss`, where a decoder's `Scores` are enough. Full logits are never held."""
        raise NotImplementedError(f"{type(self).__name__} has no loss_from_scores method")

    def loss_from_tokens(self, scores: TokenScores) -> Mapping[str, Tensor]:
        """In place of `loss`, where each token's log-probability is enough."""
        raise NotImplementedError(f"{type(self).__name__} has no loss_from_tokens method")

    def loss_from_batch(self, outputs: Tensor, rows: Sequence[Any]) -> Mapping[str, Tensor]:
        """In place of `loss`, where a row's loss depends on the other rows of the global batch.

        `outputs` has what `logits` gave each example of all the `rows`, in order and in fp32.
        "loss" has one value for each row, and the other entries are sums for `metrics`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no loss_from_batch method")

    def sums_over_set(self, outputs: Tensor, rows: Sequence[Any]) -> Mapping[str, Any]:
        """With `loss_from_batch`: more sums for `metrics`, from a whole held-out set at once."""
        return {}

    @property
    def logit_temperature(self) -> float:
        """What the logits are divided by for `loss_from_tokens`."""
        return 1.0

    def loss_from_teacher(
        self, logits: Tensor, teacher_logits: Tensor, labels: Tensor
    ) -> Mapping[str, Tensor]:
        """In place of `loss`, to learn from the frozen decoder that the option `teacher` names.

        Each call gets a few labelled positions, as fp32 logits of shape (positions, vocabulary).
        """
        raise NotImplementedError(f"{type(self).__name__} has no loss_from_teacher method")

    def baseline_row(self, row: Any, neighbour: Any) -> Any:
        """The `Row` that counts for `row` in `Scores.baseline`. No gradient flows through it.

        `neighbour` is the row before it in its global batch of the first epoch.
        """
        raise NotImplementedError(f"{type(self).__name__} has no baseline_row method")

    def rollout(self, rows: Sequence[Any], policy: Any) -> Any:
        """The `Row`s, or a `Rollout`, to train or evaluate on in place of a batch's stored `rows`.

        `policy` is the model with the weights of this step. Every rank makes this call, and must
        make the same calls to `policy`. Rank 0's rows are the ones that count.
        """
        raise NotImplementedError(f"{type(self).__name__} has no rollout method")

    @property
    def rollouts_per_row(self) -> int:
        """The most rows that `rollout` returns for each that it is given."""
        return 1

    @property
    def steps_per_rollout(self) -> int:
        """How many steps in a row train on what one call of `rollout` returns."""
        return 1

    def input_files(self) -> Sequence[Path]:
        """Other files that decide the result, such as its rewards' code. A resume checks them."""
        return ()

    @property
    def has_rollout(self) -> bool:
        return type(self).rollout is not Task.rollout

    @property
    def frozen_models(self) -> tuple[str, ...]:
        """The options that each name a frozen decoder, which runs beside the trained model.

        "reference" is no option, and stands for the run's own model before training.
        """
        return ("teacher",) if self.has_teacher else ()

    @property
    def takes_logits(self) -> bool:
        return type(self).loss is not Task.loss

    @property
    def takes_scores(self) -> bool:
        return type(self).loss_from_scores is not Task.loss_from_scores

    @property
    def takes_tokens(self) -> bool:
        return type(self).loss_from_tokens is not Task.loss_from_tokens

    @property
    def takes_batch(self) -> bool:
        return type(self).loss_from_batch is not Task.loss_from_batch

    @property
    def reads_lines(self) -> bool:
        return type(self).records_in is not Task.records_in

    @property
    def has_teacher(self) -> bool:
        return type(self).loss_from_teacher is not Task.loss_from_teacher

    @property
    def has_own_loss(self) -> bool:
        kinds = self.takes_logits, self.takes_scores, self.takes_tokens, self.takes_batch
        return any(kinds) or self.has_teacher

    @property
    def has_baseline(self) -> bool:
        return type(self).baseline_row is not Task.baseline_row

    @property
    def has_perplexity(self) -> bool:
        return not self.has_own_loss and type(self).denominator is Task.denominator

    def denominator(self, rows: int, tokens: int) -> float:
        """What the summed loss of a global batch is divided by. `tokens` counts its targets."""
        return tokens

    def metrics(self, sums: Mapping[str, Any], denominator: float) -> dict[str, float]:
        """What to log, from the other sums of `loss` over a whole step or evaluation.

        A sum is a float, or a tensor on the CPU if it has dimensions.
        """
        return {name: total / denominator for name, total in sums.items()}
