"""Finds what the model must write in a rendered chat.

Marks are put into the messages and looked for in the output. Comparing the lengths of rendered
prefixes would fail on templates that rewrite earlier turns, and searching for a reply's words
would fail on a reply that repeats the question.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from isotrain.data.encoding.capabilities import TemplateCapabilities
from isotrain.data.encoding.marks import CALL, END, START, THOUGHT, MarkedChat, Marker, take_marks
from isotrain.data.encoding.messages import Message
from isotrain.data.encoding.templates import (
    REPLY,
    Context,
    Rendering,
    Reply,
    Template,
    shared_length,
)
from isotrain.data.encoding.vocabulary import any_of
from isotrain.support.errors import UserError

_SHORT_GAP = 200  # A gap of more characters holds a message's words, and is not cached.


class ReplyFinder:
    def __init__(self, template: Template, capabilities: TemplateCapabilities) -> None:
        self._template, self._capabilities = template, capabilities
        self._stop_tokens = any_of(capabilities.stop_tokens)
        self._prompt_lengths: dict[tuple[str, ...], int] = {}

    def locate(self, messages: Sequence[Message], context: Context) -> Rendering:
        chat = MarkedChat(self._template, messages, context)
        text = chat.text
        runs = [list(run) for _, run in groupby(chat.marks, lambda mark: mark.message)]
        replies: dict[int, list[Reply]] = defaultdict(list)
        previous_end = 0
        for index, run in enumerate(runs):
            number = run[0].message
            if not chat.is_whole_reply(number):
                continue
            anchor = runs[index - 1][-1] if index else None
            start = self._start(chat.messages[:number], context, text, anchor, run[0])
            following = runs[index + 1][0] if index + 1 < len(runs) else None
            end, stop = self._end(text, run[-1], following)
            start, previous_end = max(start, previous_end), end
            if text[start : run[-1].at].strip():
                replies[number].append(Reply(start, end, stop))
        lost: dict[str, set[int]] = defaultdict(set)
        for mark in take_marks(str(chat.messages))[1]:
            if mark.kind not in chat.kinds(mark.message):
                lost[mark.kind].add(mark.message)
        unmarked = {n for n, message in enumerate(messages) if message is chat.messages[n]}
        shown = unmarked.union(chat.by_message)
        return Rendering(text, dict(replies), shown, lost[THOUGHT], lost[END] & set(replies))

    def _start(
        self,
        before: list[Message],
        context: Context,
        text: str,
        anchor: Marker | None,
        first: Marker,
    ) -> int:
        """Find where the generation prompt ends, between the previous mark and the reply's."""
        if anchor and anchor.message > first.message:  # The reply resumes after tool results.
            return first.at
        at = anchor.at if anchor else 0
        gap = text[at : first.at]
        options = repr({key: value for key, value in context.items() if key != "tools"})
        key = (gap, before[-1]["role"] if before else "", options)
        if (length := self._prompt_lengths.get(key)) is None:
            try:
                length = self._prompt_length(before, context, anchor, gap)
            except UserError:  # The template accepts the whole chat, but refuses this prefix.
                prompt = self._capabilities.generation_prompt
                found = gap.rfind(prompt)
                length = found + len(prompt) if found >= 0 else len(gap)
            if len(gap) < _SHORT_GAP and first.kind in (START, CALL):
                self._prompt_lengths[key] = length
        return at + length

    def _prompt_length(
        self, before: list[Message], context: Context, anchor: Marker | None, gap: str
    ) -> int:
        """Return how many characters of the gap are the template's prompt for a reply."""
        render, suffix = self._template.render, ""
        if before and self._capabilities.has_generation_prompt:
            prompt = render(before, context, prompt=True)
            suffix = prompt[self._shared_prefix(prompt, render(before, context)) :]
        else:
            reply = self._capabilities.message("assistant", REPLY)
            prompt = render([*before, reply], context).partition(REPLY)[0]
        opening = take_marks(prompt.partition(anchor.spelling)[2] if anchor else prompt)[0]
        length = self._shared_prefix(gap, opening)
        # A template may write the previous message differently when that ends the chat.
        early = length < len(opening) - len(suffix)
        token = self._template.tokens.search(suffix) if early else None
        if token and (at := gap.find(token[0], length)) >= 0:
            return at + self._shared_prefix(gap[at:], suffix[token.start() :])
        return length

    def _shared_prefix(self, text: str, other: str) -> int:
        """Measure the shared start of two texts, without ending inside a token such as <think>."""
        length = shared_length(text, other)
        tokens = self._template.tokens.finditer(text, max(0, length - _SHORT_GAP))
        starts = (token.start() for token in tokens if token.end() > length)
        return min(length, next(starts, length))

    def _end(self, text: str, last: Marker, following: Marker | None) -> tuple[int, str | None]:
        limit = following.at if following else len(text)
        if stop := self._stop_tokens.search(text, last.at, limit):
            return stop.end(), stop[0]
        if last.kind != CALL:
            return last.at, None
        # No token ends this call, so it runs up to what opens its result.
        if following is None:
            return limit, None
        opening = text.rfind(self._capabilities.result_opening, last.at, limit)
        if opening >= 0 and following.kind == START:
            return opening, None
        return last.at, None
