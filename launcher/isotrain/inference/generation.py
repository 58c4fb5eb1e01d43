"""Generates a model's answer to a prompt, and decodes it."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch

from isotrain.context.run import Run
from isotrain.models.prompts import Prompt
from isotrain.runs.description import stored_generation_config


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    ended_by: Literal["stop_token", "max_tokens", "positions"]


def generate(run: Run, prompt: Prompt, sampling: Sampling) -> Answer:
    most = min(sampling.max_tokens, prompt.room or sampling.max_tokens)
    settings = _settings(run, sampling, most)
    ids = torch.tensor([prompt.ids], device=run.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for key, value in run.collator.image_inputs([prompt.images], ids).items():
        inputs[key] = value.to(run.device)
    torch.manual_seed(sampling.seed)
    output = run.model.generate(**inputs, generation_config=settings)[0].tolist()

    context = prompt.context
    new = output[len(context) or 1 :]  # without a context, the output opens with a start token
    stops = settings.eos_token_id
    if new[-1] in ([stops] if isinstance(stops, int) else stops or []):
        return Answer(_text(context, new[:-1], run.tokenizer), new, "stop_token")
    limit: Any = "max_tokens" if most == sampling.max_tokens else "positions"
    return Answer(_text(context, new, run.tokenizer), new, limit)


def _settings(run: Run, sampling: Sampling, most: int) -> Any:
    """The run's own special tokens. The flags alone decide how tokens are picked."""
    stored = stored_generation_config(run.dir)
    ids = {key: value for key, value in vars(stored).items() if key.endswith("_token_id")}
    settings = type(stored)(**ids, max_new_tokens=most, use_cache=True, do_sample=False)
    if settings.pad_token_id is None:
        settings.pad_token_id = 0  # a single row is never padded
    if sampling.temperature:
        settings.update(
            do_sample=True, temperature=sampling.temperature, top_p=sampling.top_p, top_k=0
        )
    # generate() fills whatever is unset from the model's own settings.
    run.model.generation_config = copy.deepcopy(settings)
    return settings


def _text(context: list[int], new: list[int], tokenizer: Any) -> str:
    """Decoded alone, the new tokens could lose the space that they start with."""
    before, whole, alone = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for ids in (context, context + new, new)
    )
    return whole[len(before) :] if whole.startswith(before) else alone
