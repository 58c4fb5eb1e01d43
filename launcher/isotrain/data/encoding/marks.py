"""Numbered marks in a chat's messages, which show where a chat template has put each message."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, starmap
from typing import Any

from isotrain.data.encoding.messages import REASONING_KEYS, Message
from isotrain.data.encoding.templates import Context, Template
from isotrain.data.encoding.vocabulary import NONCE
from isotrain.support.errors import UserError

START, END, CALL, THOUGHT = "1234"
_MARK = re.compile(rf"{NONCE}([1-4])(\d{{7}})\d{{4}}")
_OPENED_THOUGHT = re.compile(r"<think>\s*+(?!</think>)")
_INLINE_THOUGHT = re.compile(r"(?<!<think>)(?<=\S)(?=\s*</think>)")


@dataclass(frozen=True)
class Marker:
    spelling: str
    kind: str
    message: int
    at: int  # in the text without marks


@dataclass(frozen=True)
class _Style:
    """Where marks go. Several styles are tried, since a mark can change a template's output."""

    others: bool  # whether messages that are not the assistant's are marked
    trimmed: bool  # whether the last mark goes before white space
    starts: bool  # whether the start of a text is marked, besides its end


class MarkedChat:
    """A chat's text, its messages with their marks, and where those marks fall in the text."""

    def __init__(self, template: Template, messages: Sequence[Message], context: Context) -> None:
        self.text = template.render(messages, context)
        for style in starmap(_Style, product((True, False), repeat=3)):
            self.messages = [_marked(message, n, style) for n, message in enumerate(messages)]
            try:
                unmarked, self.marks = take_marks(template.render(self.messages, context))
            except UserError:
                continue
            if unmarked == self.text:
                break
        else:
            raise UserError(
                "the chat template rewrites these messages so that the replies cannot be found. "
                "model.chat_template gives another template."
            )
        self.by_message: dict[int, list[Marker]] = {}
        for mark in self.marks:
            self.by_message.setdefault(mark.message, []).append(mark)

    def kinds(self, number: int) -> list[str]:
        return [mark.kind for mark in self.by_message.get(number, ())]

    def is_whole_reply(self, number: int) -> bool:
        message, kinds = self.messages[number], self.kinds(number)
        calls = message.get("tool_calls")
        whole = kinds.count(CALL) >= len(calls) if calls else END in kinds
        return whole and message["role"] == "assistant"


def _marked(message: Message, number: int, style: _Style) -> Message:
    is_reply = message["role"] == "assistant"

    def mark(kind: str, place: int = 0) -> str:
        return f"{NONCE}{kind}{number:07}{place:04}"

    def around(text: Any, last: str, place: int) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        body = text.strip() if style.trimmed else text.lstrip()
        head, _, tail = text.partition(body)
        if is_reply and last == END:
            body = _INLINE_THOUGHT.sub(mark(THOUGHT, place), body, count=1)
            if opened := _OPENED_THOUGHT.match(body):  # The prompt may write <think> itself.
                head, body = head + opened[0], body[opened.end() :]
        start = mark(START, place) if style.starts else ""
        return f"{head}{start}{body}{mark(last, place)}{tail}"

    def marked_part(place: int, part: dict[str, Any]) -> dict[str, Any]:
        kind = part["type"]
        if kind not in part:  # an image
            return part
        return part | {kind: around(part[kind], END if kind == "text" else THOUGHT, place)}

    def marked_call(place: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"name": function["name"] + mark(CALL, place)}}

    if not (is_reply or style.others):
        return message
    result, content = dict(message), message["content"]
    if isinstance(content, dict):  # a tool's result, whose values need not be text
        result["content"] = {
            f"{key}{mark(END, place)}": value for place, (key, value) in enumerate(content.items())
        }
    elif isinstance(content, list):
        result["content"] = list(starmap(marked_part, enumerate(content)))
    else:
        result["content"] = around(content, END, 0)
    for key in message.keys() & REASONING_KEYS:
        result[key] = around(message[key], THOUGHT, 9999)
    if "tool_calls" in message:
        result["tool_calls"] = list(starmap(marked_call, enumerate(message["tool_calls"])))
    return result


def take_marks(text: str) -> tuple[str, list[Marker]]:
    """Return the text without its marks, and the marks in order."""
    marks: dict[str, Marker] = {}
    removed = 0
    for found in _MARK.finditer(text):
        # A tool's result may repeat the name of its call, mark and all, after the turn is over.
        marks.setdefault(
            found[0], Marker(found[0], found[1], int(found[2]), found.start() - removed)
        )
        removed += len(found[0])
    return _MARK.sub("", text), list(marks.values())
