"""The model as it is now, for a task's `rollout`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from isotrain.data.rows import IGNORE, Row
from isotrain.model.generation import Decoding
from isotrain.model.prompts import Prompt, plain_text, prompt_and_reply
from isotrain.runtime.decoding import generate
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError
from isotrain.support.randomness import seed_of


@dataclass(frozen=True)
class Completion:
    """One sample of the model's reply to a stored row's prompt."""

    prompt_ids: list[int]
    token_ids: list[int]  # as they were sampled, with the stop token
    text: str
    ended_by: str  # stop_token, max_tokens, or positions if the row or the model had no more room
    reference: str  # the reply that the stored row has

    def row(self, *values: float) -> Row:
        """A row of the prompt and the sampled token ids, with labels only for the sampled ids."""
        ids = np.array(self.prompt_ids + self.token_ids)
        labels = np.array([IGNORE] * len(self.prompt_ids) + self.token_ids)
        return Row(ids, labels, values=values)


class Policy:
    def __init__(self, run: Run, feed: str, step: int) -> None:
        self.run = run
        self._key = ("rollout", run.config.train.seed, feed, step)
        self._calls = 0

    def sample(
        self, rows: Sequence[Row], count: int, max_tokens: int, temperature: float = 1.0
    ) -> list[list[Completion]]:
        """`count` completions of what comes before each row's last reply.

        The sampling noise depends on the seed, the step and the sample's index, not on the layout.
        """
        cases = [self._prompt_and_reference(row) for row in rows]
        prompts = [prompt for prompt, _ in cases for _ in range(count)]
        self._calls += 1
        seeds = [seed_of(*self._key, self._calls, number) for number in range(len(prompts))]
        answers = iter(generate(self.run, prompts, Decoding(max_tokens, temperature), seeds))
        return [
            [
                Completion(prompt.ids, answer.token_ids, answer.text, answer.ended_by, reference)
                for answer in islice(answers, count)
            ]
            for prompt, reference in cases
        ]

    def _prompt_and_reference(self, row: Row) -> tuple[Prompt, str]:
        description, seq_len = self.run.description, self.run.config.data.seq_len
        found = prompt_and_reply(row, description)
        if not found or row.images or not found[0].context:
            raise UserError(
                f"task={self.run.task.name} samples from a decoder, after a prompt of text that is "
                f"shorter than data.seq_len={seq_len}. A row has no such prompt before a reply."
            )
        prompt, reply = found
        if seq_len:
            prompt = replace(prompt, room=seq_len - len(prompt.ids))
        return prompt, plain_text(reply, description)
