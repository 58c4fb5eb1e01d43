"""Renders a chat with the model's own template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from isotrain.data.added_tokens import add_tokens_override, missing_chatml_tokens
from isotrain.data.encoding.messages import Message
from isotrain.data.encoding.vocabulary import NONCE, Vocabulary, any_of
from isotrain.support.errors import UserError

REPLY = f"{NONCE}0"  # stands for a reply's text in a trial chat
_LOOKS_LIKE_TOKEN = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_/]+\])")
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "d",
        "parameters": {"type": "object", "properties": {}},
    },
}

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

Context = dict[str, Any]  # the template's other variables, such as `tools`


@dataclass(frozen=True)
class Reply:
    start: int
    end: int  # after its end-of-turn token
    stop: str | None  # that token


@dataclass(frozen=True)
class Rendering:
    text: str
    # By message number, for replies that are written out whole. A tool's result may split a reply.
    replies: dict[int, list[Reply]]
    shown: set[int]  # These messages appear in the text, at least in part.
    lost_reasoning: set[int] = field(default_factory=set)  # messages whose reasoning is dropped
    lost_words: set[int] = field(default_factory=set)  # replies reduced to their tool calls


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the prefix that two texts, or two lists of tokens, share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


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
        self.tokens = any_of(vocabulary.structural)
        self.special = any_of(vocabulary.special)
        self.eos: str | None = tokenizer.eos_token

    def render(self, messages: Sequence[Message], context: Context, *, prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(None, context.get("tools"))
            return str(
                self._tokenizer.apply_chat_template(
                    list(messages),
                    chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **context,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            line = getattr(error, "lineno", None)
            what = f"is broken in its line {line}" if line else "refuses this chat"
            raise UserError(
                f"the chat template {what}: {str(error).rstrip('.')}. "
                "model.chat_template gives another template."
            ) from error

    @cached_property
    def trial_context(self) -> Context:
        """What trial chats are rendered with. Some templates refuse every chat without tools."""
        chat = [{"role": "user", "content": "Q"}]
        for context in ({}, {"tools": [_TRIAL_TOOL]}):
            with suppress(UserError):
                self.render(chat, context)
                return context
        return {}

    def closings(self, exchange: list[Message]) -> tuple[str, str]:
        """Return what the template writes after a reply, in the middle of a chat and at its end."""
        _, *after = self.render([*exchange, *exchange[-2:]], self.trial_context).split(REPLY)
        if not after:
            raise UserError("the chat template does not write out the assistant's replies.")
        if not self.tokens.search(after[-1]) and (spelt := _LOOKS_LIKE_TOKEN.match(after[-1])):
            raise UserError(
                f"the chat template ends a turn with {spelt[1]}, which is not a token, so the "
                f"model could not stop at it. Add it with {add_tokens_override([spelt[1]])}."
            )
        return after[0], after[-1]
