"""The shapes that Isotrain knows, in the order in which they are tried."""

from functools import partial
from typing import Any

from isotrain.data.encoder import Encoder
from isotrain.data.encoding.image_parts import listed_images
from isotrain.data.encoding.prompt_format import formatted
from isotrain.data.encoding.values import (
    as_ids,
    as_list,
    as_structure,
    as_text,
    described,
    is_blank,
    optional_text,
)
from isotrain.data.files.records import Record
from isotrain.data.rows import Row
from isotrain.data.shapes import Shape
from isotrain.errors import UserError

_FOR_TEMPLATES = ("functions", "documents", "chat_template_kwargs")
_OF_CHATS = ("system", "tools", "images", *_FOR_TEMPLATES)


def _token_ids(record: Record, encoder: Encoder) -> Row:
    input_ids = as_ids(record["input_ids"], "input_ids")
    labels = input_ids if is_blank(record["labels"]) else as_ids(record["labels"], "labels")
    if not is_blank(record["attention_mask"]):
        real = as_ids(record["attention_mask"], "attention_mask") != 0
        if len(real) != len(input_ids):
            raise UserError(
                f'"attention_mask" has {len(real)} values, and "input_ids" has {len(input_ids)}.'
            )
        if not real.all():
            encoder.note("padding, where attention_mask is 0, is removed")
            if labels is input_ids or (not encoder.encoder_decoder and len(labels) == len(real)):
                labels = labels[real]
            input_ids = input_ids[real]
    return Row(input_ids, labels)


def _chat(column: str, record: Record, encoder: Encoder) -> Row:
    options = {"system": record["system"], "images": record["images"], "column": column}
    return encoder.chat(record[column], record["tools"], variables=_variables(record), **options)


def _variables(record: Record) -> dict[str, Any]:
    """What else a chat template is given."""
    given = {key: record[key] for key in _FOR_TEMPLATES if not is_blank(record[key])}
    own = as_structure(given.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(own, dict):
        raise UserError(f'"chat_template_kwargs" must be an object, and is {described(own)}.')
    documents = given.pop("documents", None)
    if isinstance(documents, list) and documents:
        given["documents"] = [one if isinstance(one, dict) else {"text": one} for one in documents]
    return own | given


def _prompt_completion(record: Record, encoder: Encoder) -> Row:
    sides = record["prompt"], record["completion"]
    return encoder.pair(
        *sides, record["tools"], variables=_variables(record), images=record["images"]
    )


def _source_target(record: Record, encoder: Encoder) -> Row:
    source, target = as_text(record["source"], "source"), as_text(record["target"], "target")
    if not encoder.encoder_decoder:
        encoder.note("the model is a decoder, so a line feed follows each source")
        source += "\n"
    return encoder.pair(source, target)


def alpaca_row(record: Record, encoder: Encoder) -> Row:
    """For a record with `instruction`, `input`, `output`, `system`, `history` and `images`."""
    request = [
        as_text(record["instruction"], "instruction"),
        optional_text(record["input"], "input"),
    ]
    system = optional_text(record["system"], "system")
    earlier, answer = _history(record["history"]), as_text(record["output"], "output")
    if formats := encoder.option("prompt_format"):
        if earlier or (system and "{system}" not in "".join(formats)):
            encoder.note('warning: data.prompt_format has no place for "history" or "system"')
        prompt = formatted(formats, instruction=request[0], input=request[1], system=system)
        return encoder.pair(prompt, answer, images=record["images"])
    if encoder.encoder_decoder:
        said = (text for exchange in earlier for text in exchange)
        return encoder.pair(_paragraphs(system, *said, *request), answer)
    if encoder.has_chat_template or listed_images(record["images"]):
        messages, question = [], encoder.option("input_separator").join(filter(None, request))
        for asked, replied in [*earlier, (encoder.prefixed(question), answer)]:
            messages += [{"role": "user", "content": asked}]
            messages += [{"role": "assistant", "content": replied}]
        return encoder.chat(messages, system=system, images=record["images"])
    encoder.note(
        "the model has no chat template, so prompts are written under ### Instruction:, "
        "### Input: and ### Response: (model.chat_template gives a template)"
    )
    prompt = _paragraphs(
        system,
        *(f"### Instruction:\n{asked}\n\n### Response:\n{replied}" for asked, replied in earlier),
        f"### Instruction:\n{request[0]}",
        request[1] and f"### Input:\n{request[1]}",
        "### Response:\n",
    )
    return encoder.pair(prompt, answer)


def _history(history: Any) -> list[tuple[str, str]]:
    pairs = [] if is_blank(history) else as_list(history, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError('"history" must be a list of [instruction, response] pairs.')
    return [(as_text(asked, "history"), as_text(replied, "history")) for asked, replied in pairs]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _text(record: Record, encoder: Encoder) -> Row:
    return encoder.text(record["text"])


TOKEN_IDS = Shape("token ids", ("input_ids",), _token_ids, ("labels", "attention_mask"))
TEXT = Shape("text", ("text",), _text)
BUILTIN_SHAPES = (
    TOKEN_IDS,
    Shape("messages", ("messages",), partial(_chat, "messages"), _OF_CHATS),
    Shape("ShareGPT", ("conversations",), partial(_chat, "conversations"), _OF_CHATS),
    Shape("prompt/completion", ("prompt", "completion"), _prompt_completion, _OF_CHATS[1:]),
    Shape(
        "Alpaca", ("instruction", "output"), alpaca_row, ("input", "system", "history", "images")
    ),
    Shape("source/target", ("source", "target"), _source_target),
    TEXT,
)
