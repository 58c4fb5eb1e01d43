"""Reads the prompts of `generate --file`. A record becomes the tokens that it would train on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from isotrain.config.schema import Config
from isotrain.data.builtin_shapes import BUILTIN_SHAPES, PROMPT_CONTEXT, TEXT
from isotrain.data.encoder import Encoder
from isotrain.data.encoding.messages import read_turns
from isotrain.data.encoding.values import as_list, as_text, is_blank, is_given
from isotrain.data.files.records import Record, column_key
from isotrain.data.findings import Findings
from isotrain.data.rows import Row
from isotrain.data.shapes import Columns, Shape
from isotrain.data.sources import Source, TextInput, find_sources
from isotrain.data.unread import check_unread
from isotrain.model.description import ModelDescription
from isotrain.model.prompts import (
    Prompt,
    bounded_prompt,
    check_takes_prompts,
    plain_text,
    prompt_and_reply,
    uncut_encoder,
)
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import to_stderr
from isotrain.support.errors import UserError
from isotrain.training.stored_model import model_plugins

_PLACEHOLDER_REPLY = "a"  # fills a missing reply, so that the prompt ends as in training
_PROMPT_COLUMNS = (*PROMPT_CONTEXT, "image", "audio", "audios", "video", "videos")
_IDS, _MESSAGES, _SHAREGPT, _PROMPT, _ALPACA, _SOURCE, _ = BUILTIN_SHAPES
_REPLY_OPTIONAL = {
    shape.name: replace(
        shape, columns=shape.columns[:1], optional=(*shape.optional, shape.columns[1])
    )
    for shape in (_PROMPT, _ALPACA, _SOURCE)
}
# TEXT comes before source/target: beside a text, a "source" column usually names its origin.
_SHAPES = (
    *BUILTIN_SHAPES[:-1],
    _REPLY_OPTIONAL[_PROMPT.name],
    _REPLY_OPTIONAL[_ALPACA.name],
    TEXT,
    _REPLY_OPTIONAL[_SOURCE.name],
)


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    fields: dict[
        str, object
    ]  # what the output repeats: `prompt`, any `reference`, and other columns


def read_questions(
    name: str,
    config: Config,
    description: ModelDescription,
    encode_text: Callable[[str], Prompt],
    text_only: str | None,
) -> list[Question]:
    """`text_only` names a flag that was given, and that applies to bare text alone."""
    check_takes_prompts(description)
    try:
        (source,) = find_sources(replace(config.data, train=name, eval=None, stream=False)).train
    except UserError as error:
        renamed = (message.replace("data.train", "--file") for message in error.messages)
        raise UserError(*renamed) from None
    shapes = [*Plugins(config, model_plugins(config)).data_shapes(config), *_SHAPES]
    known = {column for shape in shapes for column in (*shape.columns, *shape.optional)}
    columns = Columns(shapes, {k: v for k, v in source.columns.items() if k in known})
    findings, names = Findings(), [file.name for file in source.inputs]
    encoder = uncut_encoder(config, description, findings, source.prefix, names)

    def question(record: Record) -> Question:
        shape = columns.detect(record)
        if shape in _SHAPES:  # Of the other columns, only those that belong to a prompt matter.
            unused = columns.unused(shape, record)
            unread = {name: record[name] for name in unused if column_key(name) in _PROMPT_COLUMNS}
            ignored = encoder.option("ignored_columns")
            check_unread(unread, ignored, encoder.note, "only a chat can show it")
        others = {name: record[name] for name in columns.unused(shape, record)}
        record = columns.select(shape, record)
        if (text := _bare_text(shape, record)) is not None:
            return Question(encode_text(text), others | {"prompt": text})
        if text_only:
            raise UserError(f"{text_only} is for bare text, and this is {shape.name}. Remove it.")
        asked = _as_trained(shape, record, encoder, description)
        return replace(asked, fields=others | asked.fields)

    found = list(_questions_in(source, columns, findings, question))
    if encoder.must_read_again:
        found = list(_questions_in(source, columns, findings, question))
    if not found:
        raise UserError(f"{name} holds no prompt.")
    for remark in findings.remarks:
        to_stderr(f"{name}: {remark}.")
    return found


def _questions_in(
    source: Source, columns: Columns, findings: Findings, question: Callable[[Record], Question]
) -> Iterator[Question]:
    for number, file in enumerate(source.inputs):
        if isinstance(file, TextInput):
            records = _lines("".join(file.blocks(findings.remark)))
        else:
            records = file.records(columns.is_header, findings.remark)
        for line, record in records:
            findings.place = (number, line)
            try:
                yield question(record)
            except UserError as error:
                raise UserError(f"{file.name}, {file.unit} {line}: {error}") from None


def _lines(text: str) -> Iterator[tuple[int, Record]]:
    lines = enumerate(text.split("\n"), 1)
    return ((number, {"text": line}) for number, line in lines if line.strip())


def _bare_text(shape: Shape, record: Record) -> str | None:
    if shape is TEXT:
        return as_text(record["text"], "text")
    is_text = shape is _REPLY_OPTIONAL[_PROMPT.name] and not isinstance(record["prompt"], list)
    if is_text and not any(is_given(record[name]) for name in PROMPT_CONTEXT):
        return as_text(record["prompt"], "prompt")
    return None


def _as_trained(
    shape: Shape, record: Record, encoder: Encoder, description: ModelDescription
) -> Question:
    lacked_reply = _add_missing_reply(shape, record)
    encoded = shape.encode(record, encoder)
    example = encoded if isinstance(encoded, Row) else next(iter(encoded), None)
    reference: str | None = None
    if example and shape is _IDS and is_blank(record["labels"]):
        prompt = bounded_prompt(example.input_ids.tolist(), description)
    elif example and (found := prompt_and_reply(example, description)):
        prompt, reference = found[0], plain_text(found[1], description)
    else:
        raise UserError("this record has no prompt.")
    fields: dict[str, object] = {"prompt": description.tokenizer.decode(prompt.ids)}
    if reference is not None and not lacked_reply:
        fields["reference"] = reference
    return Question(prompt, fields)


def _add_missing_reply(shape: Shape, record: Record) -> bool:
    """Give a record without a reply a placeholder, in place. Returns whether it needed that."""
    if shape in (_MESSAGES, _SHAREGPT):
        column = shape.columns[0]
        turns = read_turns(record[column], column)
        last = turns[-1] if turns else None
        if last and last.trained and _has_content(last.message):
            return False
        messages = as_list(record[column], column)
        if last and last.message["role"] == "assistant" and not _has_content(last.message):
            messages = messages[:-1]
        record[column] = [*messages, {"role": "assistant", "content": _PLACEHOLDER_REPLY}]
        return True
    if shape in (_PROMPT, _ALPACA, _SOURCE, *_REPLY_OPTIONAL.values()):
        column = _REPLY_OPTIONAL[shape.name].optional[-1]
        if is_blank(record[column]):
            record[column] = _PLACEHOLDER_REPLY
            return True
    return False


def _has_content(message: Record) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))
