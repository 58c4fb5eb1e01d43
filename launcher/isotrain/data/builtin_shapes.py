"""The shapes that Isotrain knows, in the order in which they are tried."""

from functools import partial
from typing import Any

from isotrain.data.encoder import Encoder, paragraphs
from isotrain.data.encoding.messages import as_messages, read_history
from isotrain.data.encoding.prompt_format import formatted
from isotrain.data.encoding.values import (
    as_ids,
    as_structure,
    as_text,
    described,
    is_blank,
    is_given,
    optional_text,
)
from isotrain.data.files.records import Record
from isotrain.data.images.placement import listed_images
from isotrain.data.rows import Row
from isotrain.data.shapes import Shape
from isotrain.support.errors import UserError

_TEMPLATE_COLUMNS = ("functions", "documents", "chat_template_kwargs")
_CHAT_COLUMNS = ("system", "tools", "images", *_TEMPLATE_COLUMNS)
PROMPT_CONTEXT = (*_CHAT_COLUMNS, "history")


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
    """The chat template's variables, besides the messages and the tools."""
    given = {key: record[key] for key in _TEMPLATE_COLUMNS if is_given(record[key])}
    kwargs = as_structure(given.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(kwargs, dict):
        raise UserError(f'"chat_template_kwargs" must be an object, and is {described(kwargs)}.')
    documents = given.pop("documents", None)
    if isinstance(documents, list) and documents:
        given["documents"] = [doc if isinstance(doc, dict) else {"text": doc} for doc in documents]
    return kwargs | given


def completion_row(record: Record, encoder: Encoder) -> Row:
    """For a record with `prompt`, `completion`, and any of `PROMPT_CONTEXT`."""
    record = dict.fromkeys(PROMPT_CONTEXT) | record
    ignored = encoder.option("ignored_columns")
    context = {key: record[key] for key in ("system", "history") if key not in ignored}
    return encoder.pair(
        record["prompt"],
        record["completion"],
        None if "tools" in ignored and not isinstance(record["prompt"], list) else record["tools"],
        variables=_variables(record),
        images=record["images"],
        **context,
    )


def _source_target(record: Record, encoder: Encoder) -> Row:
    source, target = as_text(record["source"], "source"), as_text(record["target"], "target")
    if not encoder.encoder_decoder:
        encoder.note("the model is a decoder, so a line feed follows each source")
        source += "\n"
    return encoder.pair(source, target)


def alpaca_row(record: Record, encoder: Encoder) -> Row:
    """For a record with `instruction`, `input`, `output`, `system`, `history` and `images`."""
    instruction = as_text(record["instruction"], "instruction")
    input_text = optional_text(record["input"], "input")
    system = optional_text(record["system"], "system")
    earlier, answer = read_history(record["history"]), as_text(record["output"], "output")
    ignored = encoder.option("ignored_columns")
    tools = None if "tools" in ignored else record.get("tools")
    if formats := encoder.option("prompt_format"):
        would_be_lost = {
            "history": bool(earlier),
            "system": bool(system) and "{system}" not in "".join(formats),
            "tools": is_given(tools),
        }
        for name, is_lost in would_be_lost.items():
            if is_lost and name not in ignored:
                raise UserError(
                    f'data.prompt_format has no place for "{name}". Remove the format, or set '
                    f"data.ignore_columns=[{name}] to train without that column."
                )
        prompt = formatted(formats, instruction=instruction, input=input_text, system=system)
        return encoder.pair(prompt, answer, images=record["images"])
    if encoder.encoder_decoder and not is_given(tools):
        said = (text for exchange in earlier for text in exchange)
        return encoder.pair(paragraphs(system, *said, instruction, input_text), answer)
    if encoder.has_chat_template or listed_images(record["images"]) or is_given(tools):
        question = encoder.option("input_separator").join(filter(None, (instruction, input_text)))
        messages = as_messages([*earlier, (encoder.prefixed(question), answer)])
        return encoder.chat(messages, tools, system=system, images=record["images"])
    encoder.note(
        "the model has no chat template, so prompts are written under ### Instruction:, "
        "### Input: and ### Response: (model.chat_template gives a template)"
    )
    prompt = paragraphs(
        system,
        *(f"### Instruction:\n{asked}\n\n### Response:\n{replied}" for asked, replied in earlier),
        f"### Instruction:\n{instruction}",
        f"### Input:\n{input_text}" if input_text else "",
        "### Response:\n",
    )
    return encoder.pair(prompt, answer)


def _text(record: Record, encoder: Encoder) -> Row:
    return encoder.text(record["text"])


TOKEN_IDS = Shape("token ids", ("input_ids",), _token_ids, ("labels", "attention_mask"))
TEXT = Shape("text", ("text",), _text)
BUILTIN_SHAPES = (
    TOKEN_IDS,
    Shape("messages", ("messages",), partial(_chat, "messages"), _CHAT_COLUMNS),
    Shape("ShareGPT", ("conversations",), partial(_chat, "conversations"), _CHAT_COLUMNS),
    Shape("prompt/completion", ("prompt", "completion"), completion_row, PROMPT_CONTEXT),
    Shape(
        "Alpaca",
        ("instruction", "output"),
        alpaca_row,
        ("input", "system", "history", "images", "tools"),
    ),
    Shape("source/target", ("source", "target"), _source_target),
    TEXT,
)
