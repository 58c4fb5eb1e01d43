"""Brings chats, in the forms that people save them, to the one form that templates expect."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from isotrain.data.encoding.values import (
    as_list,
    as_structure,
    as_text,
    described,
    is_blank,
    is_missing,
)
from isotrain.data.files.records import column_key
from isotrain.support.errors import UserError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "loss")
_STANDARD = ("role", "content", "name", "tool_call_id", *REASONING_KEYS)
# These keys are converted here, and do not reach the template as they were saved.
_TRANSLATED = (*_WEIGHT_KEYS, "from", "value", "tool_calls", "function_call")


@dataclass(frozen=True)
class ImagePart:
    value: Any = None  # None stands for the next image of the record's column


@dataclass(frozen=True)
class Turn:
    message: Message
    weight: int | None  # None where the data gives none
    saved: Message = field(default_factory=dict)  # its fields as they were saved
    saved_functions: tuple[dict[str, Any], ...] = ()  # the same, for each of its calls
    parts: tuple[str | ImagePart, ...] = ()  # its texts and images in order, if it has an image

    @property
    def has_known_role(self) -> bool:
        return self.message["role"] in _ROLES

    @property
    def trained(self) -> bool:
        return self.message["role"] == "assistant" and self.weight != 0


def read_turns(messages: Any, column: str) -> list[Turn]:
    turns = []
    unanswered: list[str] = []
    for number, item in enumerate(as_list(messages, column), 1):
        try:
            turn = _turn(item, number)
        except UserError as error:
            raise UserError(f'message {number} of "{column}": {error}') from None
        if calls := turn.message.get("tool_calls"):
            unanswered = [call["id"] for call in calls if "id" in call]
        elif turn.message["role"] == "tool" and unanswered:
            turn.message.setdefault("tool_call_id", unanswered.pop(0))
        turns.append(turn)
    return turns


def read_history(history: Any) -> list[tuple[str, str]]:
    pairs = [] if is_blank(history) else as_list(history, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError('"history" must be a list of [instruction, response] pairs.')
    return [(as_text(asked, "history"), as_text(replied, "history")) for asked, replied in pairs]


def as_messages(exchanges: list[tuple[str, str]]) -> list[Message]:
    messages = []
    for asked, replied in exchanges:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return messages


def read_tools(tools: Any) -> list[dict[str, Any]]:
    schemas = [] if is_blank(tools) else _objects(tools, "tools")
    return [
        {"type": "function", "function": schema}
        if "function" not in schema and "name" in schema
        else schema
        for schema in schemas
    ]


def _turn(item: Any, number: int) -> Turn:
    if not isinstance(item, dict):
        raise UserError(
            f'it must be an object with "role" and "content", and is {described(item)}.'
        )
    fields = {column_key(key): value for key, value in item.items()}
    saved_role = as_text(_first(fields, "role", "from"), "role")
    speaker = column_key(saved_role)
    role = _ROLES.get(speaker, saved_role)
    content = _first(fields, "content", "value")
    reasoning = _first(fields, *REASONING_KEYS)
    saved_calls = _first(fields, "tool_calls", "function_call")
    calls = [] if is_blank(saved_calls) else _calls(saved_calls)
    parts: list[str | ImagePart] = []
    if speaker == "function_call":
        # ShareGPT gives its calls no ids, and Mistral's template demands nine characters.
        numbered = enumerate(_calls(content))
        calls, content = [{"id": f"c{number:05}{n:03}", **call} for n, call in numbered], ""
    elif role == "tool" and isinstance(content, dict | list) and not _is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts, thought, more_calls = _split_content(content)
        content = "".join(part for part in parts if isinstance(part, str))
        reasoning, calls = reasoning or thought, calls + more_calls
    elif content is None and (calls or (role == "assistant" and "content" in fields)):
        content = ""
    message: Message = {"role": role, "content": as_text(content, "content")}
    functions = tuple(call.pop("saved") for call in calls)
    if calls:
        message["tool_calls"] = calls
    if not is_blank(reasoning):
        message["reasoning_content"] = as_text(reasoning, "reasoning_content")
    for key in ("name", "tool_call_id"):
        if not is_blank(fields.get(key)):
            message[key] = as_text(fields[key], key)
    saved = {
        column_key(key) if column_key(key) in _STANDARD else key: value
        for key, value in item.items()
        if column_key(key) not in _TRANSLATED and not is_missing(value)
    }
    turn = Turn(message, _weight(_first(fields, *_WEIGHT_KEYS)), saved, functions)
    has_image = any(isinstance(part, ImagePart) for part in parts)
    return replace(turn, parts=tuple(parts)) if has_image else turn


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if not is_missing(fields.get(key))), None)


def _weight(weight: Any) -> int | None:
    if is_blank(weight):
        return None
    if isinstance(weight, str):
        weight = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}.get(
            weight.strip().lower(), weight
        )
    if weight not in (0, 1):
        raise UserError(f"its weight is {described(weight)}. A message's weight is 0 or 1.")
    return int(weight)


def _is_text_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    )


def _split_content(content: list[Any]) -> tuple[list[str | ImagePart], str, list[dict[str, Any]]]:
    """Split a list of content parts into its texts and images, its reasoning and its tool calls."""
    parts: list[str | ImagePart] = []
    reasoning, calls = "", []
    for part in content:
        if not isinstance(part, dict):
            parts.append(as_text(part, "content"))
            continue
        fields = {column_key(key): value for key, value in part.items()}
        kind = column_key(str(fields.get("type", "text")))
        value = _first(fields, "text", "value", "content", kind)
        if kind in _TEXT_PARTS:
            parts.append(as_text(value, "text"))
        elif kind in _IMAGE_PARTS:
            parts.append(ImagePart(_first(fields, "image", "image_url", "url", "path", "value")))
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value, kind)
        elif kind in ("tool_call", "tool_use"):
            calls += _calls(part if value is None else value)
        else:
            raise UserError(f'it has a part of type "{kind}", which Isotrain does not read.')
    return parts, reasoning, calls


def _calls(saved: Any) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(saved, "tool_calls"):
        function = as_structure(call.get("function") or call, "function")
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise UserError('a tool call has no "name".')
        arguments = _first(function, "arguments", "parameters", "input")
        # Templates apply tojson, which would quote arguments that are already JSON a second time.
        with suppress(UserError):  # what is not JSON stays text
            arguments = {} if is_blank(arguments) else as_structure(arguments, "arguments")
        as_saved = function if call.get("function") else {"arguments": function.get("arguments")}
        function = {"name": as_text(function["name"], "name"), "arguments": arguments}
        identity = {} if is_blank(call.get("id")) else {"id": as_text(call["id"], "id")}
        calls.append({**identity, "type": "function", "function": function, "saved": as_saved})
    return calls


def _objects(saved: Any, column: str) -> list[dict[str, Any]]:
    value = as_structure(saved, column)
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    objects = [as_structure(item, column) for item in items]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(f'"{column}" must be a list of objects.')
    return objects
