"""One completion of a prompt, which may run over several turns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isotrain import IGNORE, Completion, Row


@dataclass
class Episode:
    record: dict[str, Any]  # with the prompt as the rewards get it
    origin: str
    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)  # with the tools' results
    is_sampled: list[bool] = field(default_factory=list)  # for each of those
    log_probs: list[float] = field(default_factory=list)  # 0 for a token that was not sampled
    entropies: list[float] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)  # the completion, as a chat
    is_truncated: bool = False
    is_over: bool = False

    def add_turn(self, completion: Completion, text: str) -> None:
        """The ids are kept as they were sampled. Their text might be tokenized otherwise."""
        self.completion_ids += completion.token_ids
        self.is_sampled += [True] * len(completion.token_ids)
        self.log_probs += completion.log_probs
        self.entropies += completion.entropies
        self.messages.append({"role": "assistant", "content": text})
        self.is_truncated, self.is_over = completion.ended_by != "stop_token", True

    def add_results(self, messages: list[dict[str, Any]], ids: list[int]) -> None:
        self.completion_ids += ids
        self.is_sampled += [False] * len(ids)
        self.log_probs += [0.0] * len(ids)
        self.messages += messages
        self.is_over = False

    @property
    def completion(self) -> Any:
        """As the rewards get it: messages after messages, and text after text."""
        is_chat = isinstance(self.record["prompt"], list)
        return self.messages if is_chat else self.messages[0]["content"]

    def row(self) -> Row:
        ids = np.array(self.prompt_ids + self.completion_ids)
        trained = [False] * len(self.prompt_ids) + self.is_sampled
        return Row(ids, np.where(trained, ids, IGNORE), origin=self.origin)
