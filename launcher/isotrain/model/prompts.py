"""Encodes a prompt in the form that the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from isotrain.config.schema import Config
from isotrain.data.added_tokens import all_added_tokens
from isotrain.data.encoder import Encoder
from isotrain.data.encoding.prompt_format import formatted
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.findings import Findings
from isotrain.data.images.image_file import ImageFile
from isotrain.data.images.vision import Vision, why_no_images
from isotrain.data.rows import IGNORE, Row
from isotrain.data.settings import settings_for, text_config
from isotrain.model.description import ModelDescription
from isotrain.support.errors import UserError

_UNCUT = 1 << 22  # tokens


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    context: list[int]  # the ids that the answer continues: none for an encoder-decoder
    room: int | None  # tokens that the model's positions leave for the answer
    images: Sequence[ImageFile] = ()


def uncut_encoder(
    config: Config,
    description: ModelDescription,
    findings: Findings,
    prefix: str | None = None,
    files: Sequence[str] = ("",),
) -> Encoder:
    """Encodes records as training does, whatever their length."""
    settings = settings_for(config, description.task, description.config, _UNCUT)
    added = all_added_tokens(config.model.add_tokens, description.tokenizer)
    vocabulary = Vocabulary(description.tokenizer, added, config.data.parse_special_tokens)
    prefix = config.data.prefix if prefix is None else prefix
    return Encoder(settings, vocabulary, findings, prefix, description.vision, files)


def check_takes_prompts(description: ModelDescription) -> None:
    if not (task := description.task).generates:
        raise UserError(f"A model for task={task.name} writes no text, so it takes no prompt.")
    if description.tokenizer is None:
        raise UserError(
            "This run has no tokenizer, so it cannot read a prompt. Train with model.tokenizer."
        )


def encode_prompt(
    text: str,
    system: str | None,
    raw: bool,
    description: ModelDescription,
    config: Config,
    image_paths: Sequence[str] = (),
) -> Prompt:
    tokenizer, task = description.tokenizer, description.task
    check_takes_prompts(description)
    formats = () if raw else config.data.prompt_format
    if formats and (system is None or "{system}" in "".join(formats)):
        text, system = formatted(formats, instruction=text, system=system or ""), None
    if not raw:
        text = config.data.prefix + text
    if image_paths and not description.vision:
        raise UserError(f"Remove --image, since {why_no_images(task)}.")
    images = [ImageFile.found(path, Path()) for path in image_paths]
    if images or (tokenizer.chat_template and not raw and not formats and task.aligned):
        ids = _chat_ids(text, system, tokenizer, description.vision if images else None, images)
    elif system is not None:
        why = "--raw turns it off" if raw else "this run used none"
        raise UserError(f"--system needs a chat template, and {why}. Put that text in the prompt.")
    else:
        vocabulary = _as_typed(tokenizer)
        before, after = vocabulary.input_frame
        ids = vocabulary.encode(text).tolist()
        if ids[: len(before)] != before:
            ids = before + ids
        if not task.aligned:  # A decoder would read an EOS as the end of the text.
            ids += after
    if not ids:
        if vocabulary.eos is None:
            raise UserError("The prompt is empty, and this tokenizer has no token to start from.")
        ids = [vocabulary.eos]  # what precedes a new document
    return bounded_prompt(ids, description, images)


def prompt_and_reply(
    example: Row, description: ModelDescription
) -> tuple[Prompt, list[int]] | None:
    """An example's last reply, and all that comes before it. None if either is missing."""
    labelled = np.flatnonzero(example.labels != IGNORE)
    if not len(labelled):
        return None
    ids, start = example.input_ids, 0
    if description.task.aligned:
        reply_starts = labelled[np.diff(labelled, prepend=-2) > 1]
        start = reply_starts[-1]
        ids = ids[:start]
    reply = example.labels[labelled[labelled >= start]].tolist()
    images = example.images[0] if example.images else ()
    return (bounded_prompt(ids.tolist(), description, images), reply) if len(ids) else None


def plain_text(ids: list[int], description: ModelDescription) -> str:
    """A reply as it is scored: without special tokens, or space at its ends."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return str(description.tokenizer.decode(ids, **options)).strip()


def bounded_prompt(
    ids: list[int], description: ModelDescription, images: Sequence[ImageFile] = ()
) -> Prompt:
    task = description.task
    limit = getattr(text_config(description.config), "max_position_embeddings", None)
    needed = len(ids) + 1 if task.aligned else len(ids)  # A decoder's answer shares the positions.
    if limit and needed > limit:
        raise UserError(
            f"The prompt has {len(ids)} tokens, which leaves no room in this model's {limit} "
            "positions. Shorten it."
        )
    context = ids if task.aligned else []
    used = len(context) or 1  # An encoder-decoder's answer follows only its start token.
    return Prompt(ids, context, limit - used if limit else None, images)


@lru_cache(maxsize=1)
def _as_typed(tokenizer: Any) -> Vocabulary:
    """A vocabulary copies its tokenizer, which takes too long to do for each prompt."""
    return Vocabulary(tokenizer, (), parse_special_tokens=True)


def _chat_ids(
    text: str, system: str | None, tokenizer: Any, vision: Vision | None, images: list[ImageFile]
) -> list[int]:
    turns: list[tuple[str, Any]] = [("system", system), ("user", text)]
    messages = [{"role": role, "content": words} for role, words in turns if words is not None]
    options = {"tokenize": False, "add_generation_prompt": True}
    if vision:
        for message in messages:
            message["content"] = [{"type": "text", "text": message["content"]}]
        messages[-1]["content"][:0] = [{"type": "image"}] * len(images)
        options["chat_template"] = vision.chat_template
    try:
        chat = tokenizer.apply_chat_template(messages, **options)
    except jinja2.TemplateError as error:
        raise UserError(
            f"The chat template refuses this prompt: {error}. Leave out --system, or use --raw."
        ) from error
    if vision:
        chat = vision.expanded([chat], images)[0][0]
    return tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]
