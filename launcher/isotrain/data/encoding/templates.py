"""Renders a chat with the model's own template, and finds the assistant's turns in the text.

Numbered marks are put into the messages and looked for in the output. Comparing the lengths of
rendered prefixes would fail on templates that rewrite earlier turns, and searching for a reply's
words would fail on a reply that repeats the question.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain.data.encoding.messages import Message
from isotrain.data.encoding.vocabulary import NONCE, Vocabulary, any_of
from isotrain.errors import UserError
from isotrain.models.tokenizer import add_tokens_override, missing_chatml_tokens

_START, _END, _CALL, _THOUGHT = "1234"
_MARK = re.compile(rf"{NONCE}([1-4])(\d{{7}})\d{{4}}")
_REPLY = f"{NONCE}0"
_LOOKS_LIKE_TOKEN = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_/]+\])")

# Some templates print today's date, which would give each day and time zone other rows.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(
        f" | replace('%{code}', '{value}')"
        for code, value in zip(
            ("Y", "y", "m", "d", "-d", "b", "B", "a", "A", "H", "M", "S"),
            ("2025", "25", "01", "01", "1", "Jan", "January", "Wed", "Wednesday", "00", "00", "00"),
            strict=True,
        )
    )
    + " }}{% endmacro %}\n"
)

Tools = list[dict[str, Any]] | None
Marks = dict[int, list[tuple[str, int]]]  # message -> the kind and position of each mark


@dataclass(frozen=True)
class Reply:
    start: int
    end: int  # after its end-of-turn token
    stop: str | None  # that token


@dataclass(frozen=True)
class Rendering:
    text: str
    replies: dict[int, Reply]  # by message; only those that the template writes out whole
    shown: set[int]  # messages of which something is in the text


class Template:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        if not tokenizer.chat_template:
            missing = missing_chatml_tokens(tokenizer)
            tokens = f" {add_tokens_override(missing)}" if missing else ""
            raise UserError(
                "this is a chat, and the model has no chat template. Give one with "
                f"model.chat_template=chatml{tokens}, or set model.chat_template to a Jinja file "
                "or to a chat model's id."
            )
        if not vocabulary.fast:
            raise UserError("chats need a tokenizer that has a tokenizer.json, and this has none.")
        self._tokens = any_of(vocabulary.structural)
        self._special = any_of(vocabulary.special)
        question = [{"role": "user", "content": "Q"}]
        self._prompts = self.render(question, None, prompt=True) != self.render(question, None)
        self._ends = any_of(self._find_ends(question))

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(None, tools)
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=tools,
                    chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
                    add_generation_prompt=prompt,
                    tokenize=False,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            line = getattr(error, "lineno", None)
            what = f"is broken in its line {line}" if line else "refuses this chat"
            raise UserError(
                f"the chat template {what}: {str(error).rstrip('.')}. "
                "model.chat_template gives another template."
            ) from error

    def _find_ends(self, question: list[Message]) -> set[str]:
        """The tokens that end a reply, in the middle of a chat and at its end."""
        exchange = [*question, {"role": "assistant", "content": _REPLY}]
        _, *after = self.render(exchange * 2, None).split(_REPLY)
        if not after:
            raise UserError("the chat template does not write out the assistant's replies.")
        last = self._tokens.search(after[-1])
        if last is None and (spelt := _LOOKS_LIKE_TOKEN.match(after[-1])):
            raise UserError(
                f"the chat template ends a turn with {spelt[1]}, which is not a token, so the "
                f"model could not stop at it. Add it with {add_tokens_override([spelt[1]])}."
            )
        middle = self._tokens.match(after[0].lstrip())
        return {found[0] for found in (middle, last) if found}

    def locate(self, messages: Sequence[Message], tools: Tools) -> Rendering:
        text = self.render(messages, tools)
        # A template that looks at how a message begins or ends may notice a mark there.
        for starts, trimmed in ((True, True), (False, True), (True, False), (False, False)):
            marked = [_marked(m, number, starts, trimmed) for number, m in enumerate(messages)]
            unmarked, marks = _take_marks(self.render(marked, tools))
            if unmarked == text:
                break
        else:
            raise UserError(
                "the chat template rewrites these messages so that the replies cannot be found. "
                "model.chat_template gives another template."
            )
        replies: dict[int, Reply] = {}
        floor = 0
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or not _is_whole(message, marks.get(number, [])):
                continue
            kind, start = marks[number][0]
            if kind != _START or message["content"][:1].isspace():
                opened = self._opening_end(marked[:number], tools, text, marks)
                start = max(floor, min(start, opened))
            later = (found[0][1] for other, found in marks.items() if other > number)
            last = marks[number][-1][1]
            limit = min((at for at in later if at >= last), default=len(text))
            stop = self._ends.search(text, last, limit)
            if stop is None and "tool_calls" in message:
                stop = self._special.search(text, last, limit)
            if text[start:last].strip() or "tool_calls" in message:
                floor = stop.end() if stop else limit if "tool_calls" in message else last
                replies[number] = Reply(start, floor, stop[0] if stop else None)
        return Rendering(text, replies, set(marks))

    def _opening_end(self, before: list[Message], tools: Tools, text: str, marks: Marks) -> int:
        """Where the text leaves what the template writes to prompt a reply to these messages."""
        if before and self._prompts:
            prompt = self.render(before, tools, prompt=True)
        else:
            answered = self.render([*before, {"role": "assistant", "content": _REPLY}], tools)
            prompt = answered.partition(_REPLY)[0]
        prompt, earlier = _take_marks(prompt)
        at, opening = 0, prompt
        if shared := earlier.keys() & marks.keys():
            number = max(shared, key=lambda number: earlier[number][-1][1])
            at, opening = marks[number][-1][1], prompt[earlier[number][-1][1] :]
        pairs = enumerate(zip(opening, text[at:], strict=False))
        end = at + next((place for place, (a, b) in pairs if a != b), len(opening))
        # <think> and <tool_call> begin alike, but a token belongs whole to one side.
        for token in self._tokens.finditer(text, at):
            if token.end() > end:
                return min(end, token.start())
        return end


def _marked(message: Message, number: int, starts: bool, trimmed: bool) -> Message:
    def mark(kind: str, place: int = 0) -> str:
        return f"{NONCE}{kind}{number:07}{place:04}"

    def inside(text: str, first: str, last: str) -> str:
        body = text.strip() if trimmed else text.lstrip()
        head, _, tail = text.partition(body)
        return f"{head}{first}{body}{last}{tail}"

    marked = dict(message)
    if message["content"].strip():
        first = mark(_START) if starts and message["role"] == "assistant" else ""
        marked["content"] = inside(message["content"], first, mark(_END))
    if "reasoning_content" in message:
        marked["reasoning_content"] = inside(message["reasoning_content"], "", mark(_THOUGHT))
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for place, call in enumerate(message["tool_calls"]):
            name = call["function"]["name"] + mark(_CALL, place)
            marked["tool_calls"].append({**call, "function": {**call["function"], "name": name}})
    return marked


def _take_marks(marked: str) -> tuple[str, Marks]:
    marks: Marks = {}
    seen: set[str] = set()
    removed = 0
    for found in _MARK.finditer(marked):
        kind, number = found[1], int(found[2])
        # A tool's result may repeat the name of its call, mark and all, after the turn is over.
        if found[0] not in seen:
            marks.setdefault(number, []).append((kind, found.start() - removed))
        seen.add(found[0])
        removed += len(found[0])
    return _MARK.sub("", marked), marks


def _is_whole(message: Message, marks: list[tuple[str, int]]) -> bool:
    kinds = [kind for kind, _ in marks]
    if "tool_calls" in message:
        return kinds.count(_CALL) >= len(message["tool_calls"])
    return _END in kinds
