"""Prompts a model in the form that it was trained on, and decodes its answer."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import jinja2
import torch

from isotrain.config.schema import Config
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.settings import text_config
from isotrain.errors import UserError
from isotrain.models.description import ModelDescription
from isotrain.runs.description import stored_generation_config
from isotrain.training.run import Run


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    room: int | None  # tokens that the model's positions leave for the answer


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    ended_by: Literal["stop_token", "max_tokens", "positions"]


def encode_prompt(
    text: str, system: str | None, raw: bool, description: ModelDescription, config: Config
) -> Prompt:
    tokenizer, seq2seq = description.tokenizer, description.config.is_encoder_decoder
    if tokenizer is None:
        raise UserError(
            "This run has no tokenizer, so it cannot read a prompt. Train with model.tokenizer."
        )
    text = text if raw else config.data.prefix + text
    if tokenizer.chat_template and not raw and not seq2seq:
        ids = _chat_ids(text, system, tokenizer)
    elif system is not None:
        why = "--raw turns it off" if raw else "this run has none"
        raise UserError(f"--system needs a chat template, and {why}. Put that text in the prompt.")
    else:
        vocabulary = Vocabulary(tokenizer, (), parse_special_tokens=True)
        before, after = vocabulary.input_frame
        ids = vocabulary.encode(text).tolist()
        ids = ids if ids[: len(before)] == before else before + ids
        ids += after if seq2seq else []  # a decoder would read an EOS as the end of the text
    if not ids:
        if vocabulary.eos is None:
            raise UserError("The prompt is empty, and this tokenizer has no token to start from.")
        ids = [vocabulary.eos]  # what precedes a new document

    limit = getattr(text_config(description.config), "max_position_embeddings", None)
    if limit and len(ids) + (not seq2seq) > limit:
        raise UserError(
            f"The prompt has {len(ids)} tokens, which leaves no room in this model's {limit} "
            "positions. Shorten it."
        )
    return Prompt(ids, limit - (1 if seq2seq else len(ids)) if limit else None)


def _chat_ids(text: str, system: str | None, tokenizer: Any) -> list[int]:
    turns = [("system", system), ("user", text)]
    messages = [{"role": role, "content": words} for role, words in turns if words is not None]
    try:
        chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise UserError(
            f"The chat template refuses this prompt: {error}. Leave out --system, or use --raw."
        ) from error
    return tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]


def generate(run: Run, prompt: Prompt, sampling: Sampling) -> Answer:
    most = min(sampling.max_tokens, prompt.room or sampling.max_tokens)
    settings = _settings(run, sampling, most)
    ids = torch.tensor([prompt.ids], device=run.device)
    torch.manual_seed(sampling.seed)
    output = run.model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings
    )[0].tolist()

    seq2seq = run.description.config.is_encoder_decoder
    context = [] if seq2seq else prompt.ids
    new = output[1 if seq2seq else len(context) :]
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
