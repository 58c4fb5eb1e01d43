"""Encodes a prompt in the form that the model was trained on."""

from dataclasses import dataclass
from typing import Any

import jinja2

from isotrain.config.schema import Config
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.settings import text_config
from isotrain.errors import UserError
from isotrain.models.description import ModelDescription


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    context: list[int]  # those that the answer continues: all for a decoder, and otherwise none
    room: int | None  # tokens that the model's positions leave for the answer


def encode_prompt(
    text: str, system: str | None, raw: bool, description: ModelDescription, config: Config
) -> Prompt:
    tokenizer, task = description.tokenizer, description.task
    if not task.generates:
        raise UserError(f"A model for task={task.name} writes no text, so it takes no prompt.")
    if tokenizer is None:
        raise UserError(
            "This run has no tokenizer, so it cannot read a prompt. Train with model.tokenizer."
        )
    text = text if raw else config.data.prefix + text
    if tokenizer.chat_template and not raw and task.aligned:
        ids = _chat_ids(text, system, tokenizer)
    elif system is not None:
        why = "--raw turns it off" if raw else "this run has none"
        raise UserError(f"--system needs a chat template, and {why}. Put that text in the prompt.")
    else:
        vocabulary = Vocabulary(tokenizer, (), parse_special_tokens=True)
        before, after = vocabulary.input_frame
        ids = vocabulary.encode(text).tolist()
        ids = ids if ids[: len(before)] == before else before + ids
        ids += [] if task.aligned else after  # a decoder would read an EOS as the end of the text
    if not ids:
        if vocabulary.eos is None:
            raise UserError("The prompt is empty, and this tokenizer has no token to start from.")
        ids = [vocabulary.eos]  # what precedes a new document

    limit = getattr(text_config(description.config), "max_position_embeddings", None)
    if limit and len(ids) + task.aligned > limit:
        raise UserError(
            f"The prompt has {len(ids)} tokens, which leaves no room in this model's {limit} "
            "positions. Shorten it."
        )
    context = ids if task.aligned else []
    return Prompt(ids, context, limit - (len(context) or 1) if limit else None)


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
