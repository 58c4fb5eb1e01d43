"""What generating needs besides a run: its settings, batches and answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import torch

from isotrain.model.prompts import Prompt
from isotrain.model.sampling import Sample, SampleRequest

_USUAL_BATCH = 8
# On a GPU, a decoding step for many prompts takes no longer than for a few. So short prompts get
# larger batches, up to this many prompts and this many tokens in the KV cache.
_GPU_BATCH, _GPU_CACHE_TOKENS = 64, 16384


@dataclass(frozen=True)
class Decoding:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    beams: int = 1
    batch: int | None = None  # None: by the device, and the prompts' lengths
    top_k: int = 0  # 0 sets no limit

    def lines(self, device: torch.device, cached_tokens: int = 1) -> int:
        """How many prompts go into a batch, if each takes this many tokens of the KV cache."""
        if self.batch or device.type != "cuda":
            return self.batch or _USUAL_BATCH
        return max(_USUAL_BATCH, min(_GPU_BATCH, _GPU_CACHE_TOKENS // cached_tokens))

    def token_limit(self, prompt: Prompt) -> int:
        return min(self.max_tokens, prompt.room or self.max_tokens)

    def request(self, prompt: Prompt, stops: list[int], seed: int) -> SampleRequest:
        settings = self.temperature, self.top_p, self.top_k
        return SampleRequest(prompt.ids, self.token_limit(prompt), stops, seed, *settings)


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    ended_by: Literal["stop_token", "max_tokens", "positions"]
    log_probs: list[float]  # These two are as in `Sample`.
    entropies: list[float]


def prompt_batches(
    prompts: Sequence[Prompt], decoding: Decoding, device: torch.device
) -> Iterator[tuple[int, list[list[int]]]]:
    """For each limit on an answer's tokens, yields batches of prompts of similar length."""
    by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number].ids))
    for limit, group in groupby(by_length, lambda number: decoding.token_limit(prompts[number])):
        numbers = list(group)
        texts = [number for number in numbers if not prompts[number].images]
        batches: list[list[int]] = []
        for number in texts:  # Each is the longest of its batch so far.
            cached = decoding.beams * (len(prompts[number].ids) + limit)
            if not batches or len(batches[-1]) >= decoding.lines(device, cached):
                batches.append([])
            batches[-1].append(number)
        yield limit, batches + [[number] for number in numbers if prompts[number].images]


def answer_from(
    prompt: Prompt, sample: Sample, stops: list[int], decoding: Decoding, tokenizer: Any
) -> Answer:
    new = sample.token_ids
    figures = sample.log_probs, sample.entropies
    if new and new[-1] in stops:
        return Answer(_text(prompt.context, new[:-1], tokenizer), new, "stop_token", *figures)
    text = _text(prompt.context, new, tokenizer)
    if decoding.token_limit(prompt) == decoding.max_tokens:
        return Answer(text, new, "max_tokens", *figures)
    return Answer(text, new, "positions", *figures)


def _text(context: list[int], new: list[int], tokenizer: Any) -> str:
    """Decoded alone, the new tokens could lose the space that they start with."""
    before, whole, alone = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for ids in (context, context + new, new)
    )
    return whole[len(before) :] if whole.startswith(before) else alone
