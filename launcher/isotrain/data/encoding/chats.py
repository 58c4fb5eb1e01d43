"""A chat's tokens, as the template gives them, with the assistant's turns labelled."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from isotrain.data.encoding.capabilities import TemplateCapabilities
from isotrain.data.encoding.messages import Turn
from isotrain.data.encoding.replies import ReplyFinder
from isotrain.data.encoding.templates import Context, Rendering, Reply, Template
from isotrain.data.encoding.values import whole_characters
from isotrain.data.encoding.vocabulary import NONCE, Vocabulary, alias_of, any_of, head_of
from isotrain.data.findings import Findings
from isotrain.data.images.image_file import ImageFile
from isotrain.data.images.vision import Vision
from isotrain.data.rows import IGNORE, Ints, Row
from isotrain.data.settings import DataSettings
from isotrain.support.errors import UserError

_HIDDEN = rf"{NONCE}9(\d{{7}})"  # what `_hide` writes for a control token, with the token's id


class ChatEncoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        findings: Findings,
        settings: DataSettings,
        vision: Vision | None = None,
    ) -> None:
        self._vision, self._drop_long = vision, settings.drop_long
        self._accept_dropped = settings.accept_dropped
        self._vocabulary, self._findings, self._seq_len = vocabulary, findings, settings.seq_len
        self._template = template = Template(vocabulary)
        self._capabilities = TemplateCapabilities(template)
        self._finder = ReplyFinder(template, self._capabilities)
        self._guarded = any_of(vocabulary.guarded)
        self._hidden_or_real = re.compile(f"{_HIDDEN}|{self._guarded.pattern}")
        self._spellings = {number: token for token, number in vocabulary.ids.items()}

    def encode(
        self, turns: Sequence[Turn], context: Context, images: Sequence[ImageFile] = ()
    ) -> Row:
        vocabulary = self._vocabulary
        # An assistant writes tokens such as <think> itself, so its turns hide only special ones.
        messages = [
            self._hide(
                self._capabilities.adapted(turn),
                vocabulary.typed_special if turn.message["role"] == "assistant" else self._guarded,
            )
            for turn in turns
        ]
        context = self._hide(context, self._guarded)
        rendering = self._finder.locate(messages, context)
        for key, event in (("tools", "dropped_tool_lists"), ("documents", "dropped_documents")):
            without = {other: value for other, value in context.items() if other != key}
            if key in context and self._renders_as(rendering.text, messages, without):
                self._dropped(event, f"its {key}")
        # Templates are made to drop the reasoning of earlier turns, but not that of the last.
        if turns[-1].trained and len(turns) - 1 in rendering.lost_reasoning:
            self._refuse_unless_accepted("the reasoning of its last reply")
        self._findings.count("dropped_reasoning", len(rendering.lost_reasoning))
        self._findings.count("dropped_words", len(rendering.lost_words))
        replies = self._trained_replies(turns, rendering)
        text = whole_characters(rendering.text, "messages")
        eos = vocabulary.tokenizer.eos_token
        if eos and replies and replies[-1].stop is None and turns[-1].trained:
            replies[-1] = Reply(replies[-1].start, len(text) + len(eos), eos)
            text += eos
        self._note_stops(replies, text)
        edges = [edge for reply in replies for edge in (reply.start, reply.end)]
        backend = vocabulary.backend(frozenset())
        parts = [text[a:b] for a, b in pairwise([0, *edges, len(text)])]
        if self._vision:
            parts, image_tokens = self._vision.expanded(parts, images)
        if re.search(_HIDDEN, text):
            parts, backend = list(map(self._reveal, parts)), vocabulary.backend(vocabulary.guarded)
        edges = list(accumulate(map(len, parts[:-1])))
        encoding = head_of(backend, "".join(parts), None if images else self._seq_len)
        ids = np.array(encoding.ids, np.int64)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            trained |= (ends > start) & (starts < end)
        row = Row(ids, np.where(trained, ids, IGNORE))
        if self._vision:
            self._check_image_tokens(np.flatnonzero(ids == self._vision.token_id), image_tokens)
        return replace(row, images=(tuple(images),)) if images else row

    def _check_image_tokens(self, places: Ints, wanted: int) -> None:
        """The vision tower's output needs every image token, so truncation must not remove any."""
        if len(places) != wanted or not wanted:
            raise UserError(
                f"its images need {wanted:,} image tokens, and the tokenizer writes {len(places):,}"
                ". Use the tokenizer and the processor that belong to this model."
            )
        if (needed := places[-1] + 1) > self._seq_len and not self._drop_long:
            raise UserError(
                f"data.seq_len={self._seq_len} would cut an image, which needs {needed:,} tokens "
                "with all before it. Raise it, or make images smaller with model.image_processor."
            )
        if needed <= self._seq_len:
            self._findings.image_tokens = max(self._findings.image_tokens, wanted)

    def _trained_replies(self, turns: Sequence[Turn], rendering: Rendering) -> list[Reply]:
        replies = []
        for number, turn in enumerate(turns):
            message = turn.message
            said = bool(message["content"].strip()) or "tool_calls" in message
            if turn.trained and number in rendering.replies:
                replies += rendering.replies[number]
            elif turn.trained and not said:
                self._findings.count("empty_answers")
            elif turn.trained:
                kind = "a tool call" if "tool_calls" in message else "a reply"
                self._dropped("dropped_turns", f"message {number + 1}, which is {kind} to train on")
            elif said and number not in rendering.shown:
                self._dropped("dropped_messages", f"message {number + 1} ({message['role']})")
            if turn.weight == 1 and not turn.trained:
                self._findings.count("weighted_prompts")
            if not turn.has_known_role:
                self._findings.count("other_roles")
        return sorted(replies, key=lambda reply: reply.start)

    def _dropped(self, event: str, what: str) -> None:
        self._refuse_unless_accepted(what)
        self._findings.count(event)

    def _refuse_unless_accepted(self, what: str) -> None:
        if not self._accept_dropped:
            raise UserError(
                f"the chat template would drop {what}. Give one that writes it, as "
                "model.chat_template=chatml does with tools, or set data.accept_dropped=true to "
                "train without it."
            )

    def _renders_as(self, text: str, messages: Sequence[Any], context: Context) -> bool:
        try:
            return self._template.render(messages, context) == text
        except UserError:  # The template cannot do without what was left out.
            return False

    def _note_stops(self, replies: Sequence[Reply], text: str) -> None:
        ids, tokens = self._vocabulary.ids, self._template.tokens
        self._findings.stop_ids.update(ids[reply.stop] for reply in replies if reply.stop)
        bodies = (text[reply.start : reply.end].removesuffix(reply.stop or "") for reply in replies)
        inner = self._capabilities.inner_tokens.union(*map(tokens.findall, bodies))
        self._findings.inner_ids.update(ids[token] for token in inner)

    def _hide(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Replace control tokens typed in the data, so that any that remain are the template's."""
        if isinstance(value, str):
            ids = self._vocabulary.ids
            hidden, count = tokens.subn(lambda token: f"{NONCE}9{ids[token[0]]:07}", value)
            self._findings.count("typed_control_tokens", count)
            return hidden
        if isinstance(value, dict):
            return {
                self._hide(key, tokens): self._hide(item, tokens) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._hide(item, tokens) for item in value]
        return value

    def _reveal(self, text: str) -> str:
        """Give typed tokens their spelling back, and the template's tokens their aliases."""

        def spelt(found: re.Match[str]) -> str:
            if found[1]:
                return self._spellings.get(int(found[1]), found[0])
            return alias_of(self._vocabulary.ids[found[0]])

        return self._hidden_or_real.sub(spelt, text)
