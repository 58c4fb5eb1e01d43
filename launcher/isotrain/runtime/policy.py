"""The model as it is now, for a task's `rollout`."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from isotrain.data.batches.listed_rows import ListedRows
from isotrain.data.encoder import Encoder
from isotrain.data.findings import Findings
from isotrain.data.rows import IGNORE, Rollout, Row
from isotrain.model.generation import Answer, Decoding
from isotrain.model.prompts import Prompt, plain_text, prompt_and_reply, uncut_encoder
from isotrain.runtime.decoding import Sampler, generate
from isotrain.runtime.run import Run
from isotrain.runtime.shared_prompts import load_made_rows
from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError
from isotrain.support.randomness import seed_of

Result = TypeVar("Result")


@dataclass(frozen=True)
class Completion:
    """One sample of the model's reply to a prompt."""

    prompt_ids: list[int]
    text: str
    token_ids: list[int]  # as they were sampled, with the stop token
    ended_by: str  # stop_token, max_tokens, or positions if the row or the model had no more room
    log_probs: list[float]  # These two are for each token, as in `Sample`.
    entropies: list[float]
    reference: str = ""  # the reply that the stored row has

    def row(self, *values: float) -> Row:
        """A row of the prompt and the sampled token ids, with labels only for the sampled ids."""
        ids = np.array(self.prompt_ids + self.token_ids)
        labels = np.array([IGNORE] * len(self.prompt_ids) + self.token_ids)
        return Row(ids, labels, values=values)


class Policy:
    """Every rank must make the same calls to it, and gets the same results."""

    def __init__(self, run: Run, feed: str, step: int, origins: Sequence[str] = ()) -> None:
        self.run, self.step = run, step
        self.is_training = feed == "train"  # If not, `step` counts an evaluation's batches.
        self.origins = origins  # the file and line of each stored row
        self._key = ("rollout", run.config.train.seed, feed, step)
        self._calls = self._calls_once = 0

    def rollout(self, rows: Sequence[Row]) -> Rollout:
        made = self.run.task.rollout(rows, self)
        return made if isinstance(made, Rollout) else Rollout(list(made))

    def seed(self, *labels: int | str) -> int:
        """A number that follows from the run's seed, the step and these labels."""
        return seed_of(*self._key, *labels)

    def sample(
        self, rows: Sequence[Row], count: int, max_tokens: int, temperature: float = 1.0
    ) -> list[list[Completion]]:
        """`count` completions of what comes before each row's last reply."""
        cases = [self._prompt_and_reference(row) for row in rows]
        prompts = [ids for ids, _ in cases for _ in range(count)]
        completions = iter(self.complete(prompts, [max_tokens] * len(prompts), temperature))
        return [
            [replace(completion, reference=reference) for completion in islice(completions, count)]
            for _, reference in cases
        ]

    def complete(
        self,
        prompts: Sequence[list[int]],
        max_tokens: Sequence[int],
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        sampler: Sampler | None = None,
    ) -> list[Completion]:
        """A completion of each list of token ids. Equal prompts in a row are computed once.

        The noise depends on the seed, the step and the prompt's index, not on the layout.
        """
        seq_len = self.run.config.data.seq_len
        limited = [
            Prompt(ids, ids, min(most, seq_len - len(ids)) if seq_len else most)
            for ids, most in zip(prompts, max_tokens, strict=True)
        ]
        self._calls += 1
        decoding = Decoding(max(max_tokens), temperature, top_p, top_k=top_k)
        answers = self._answers(limited, decoding, sampler)
        return [
            Completion(ids, **vars(answer)) for ids, answer in zip(prompts, answers, strict=True)
        ]

    def log_probs(self, rows: Sequence[Row], reference: bool = False) -> list[NDArray[Any]]:
        """For a task with `loss_from_tokens`: each token's log-probability, or 0 if unlabelled.

        They come from the training pass, or with `reference`, from the model before training.
        """
        listed = ListedRows(tuple(rows), ("a rollout",) * len(rows), self.run.task)
        batch = load_made_rows(self.run, listed)
        return list(self.run.objective.token_log_probs(batch, reference))

    def once(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0 alone, with seeded random numbers. All ranks get its result.

        They all get its `UserError` too, on which the run saves and stops.
        """
        self._calls_once += 1
        outcome: tuple[Any, tuple[str, ...]] | None = None
        if self.run.rank == 0:
            seed = self.seed("once", self._calls_once)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                with torch.random.fork_rng([]):
                    torch.default_generator.manual_seed(seed)
                    outcome = work(), ()
            except UserError as error:
                outcome = None, error.messages
        result, messages = self.run.grid.gather_objects(outcome)[0]
        if messages:
            raise UserError(*messages)
        return result

    @cached_property
    def encoder(self) -> Encoder:
        """Encodes text as the run's data is encoded, but truncates nothing."""
        return uncut_encoder(self.run.config, self.run.description, Findings())

    def _answers(
        self, prompts: list[Prompt], decoding: Decoding, sampler: Sampler | None
    ) -> list[Answer]:
        run = self.run

        def between_batches() -> None:
            run.phase(f"step {run.step + 1}, sampling")
            run.raise_if_signalled()

        seeds = [self.seed(self._calls, number) for number in range(len(prompts))]
        answers = generate(run, prompts, decoding, seeds, between_batches, sampler)
        if run.samples_folder and run.rank == 0:
            run.samples_folder.mkdir(exist_ok=True)
            self._samples_file(run.samples_folder).write_text(json.dumps([*map(asdict, answers)]))
        return answers

    def _samples_file(self, folder: Path) -> Path:
        return folder / f"{digest_of([*self._key, self.run.step, self._calls])}.json"

    def _prompt_and_reference(self, row: Row) -> tuple[list[int], str]:
        description, seq_len = self.run.description, self.run.config.data.seq_len
        found = prompt_and_reply(row, description)
        if not found or row.images or not found[0].context:
            raise UserError(
                f"task={self.run.task.name} samples from a decoder, after a prompt of text that is "
                f"shorter than data.seq_len={seq_len}. A row has no such prompt before a reply."
            )
        prompt, reply = found
        return prompt.ids, plain_text(reply, description)
