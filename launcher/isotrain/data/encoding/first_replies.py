"""Finds the replies in a chat under `model.rules=1`.

A stored run resumes only on the very same labels, so this must not change.
"""

from collections.abc import Sequence

from isotrain.data.encoding.marks import START, MarkedChat, take_marks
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


class FirstReplyFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        question = [{"role": "user", "content": "Q"}]
        self._prompts = template.render(question, {}, prompt=True) != template.render(question, {})
        middle, last = template.closings([*question, {"role": "assistant", "content": REPLY}])
        ends = (template.tokens.match(middle.lstrip()), template.tokens.search(last))
        self._ends = any_of(found[0] for found in ends if found)

    def locate(self, messages: Sequence[Message], context: Context) -> Rendering:
        chat = MarkedChat(self._template, messages, context, first_rules=True)
        text, marks = chat.text, chat.by_message
        replies: dict[int, list[Reply]] = {}
        floor = 0
        for number, message in enumerate(messages):
            if not chat.is_whole_reply(number):
                continue
            start, last = marks[number][0].at, marks[number][-1].at
            if marks[number][0].kind != START or message["content"][:1].isspace():
                start = max(floor, min(start, self._opening_end(chat, number, context)))
            later = (found[0].at for other, found in marks.items() if other > number)
            limit = min((at for at in later if at >= last), default=len(text))
            stop = self._ends.search(text, last, limit)
            if stop is None and "tool_calls" in message:
                stop = self._template.special.search(text, last, limit)
            if text[start:last].strip() or "tool_calls" in message:
                floor = stop.end() if stop else limit if "tool_calls" in message else last
                replies[number] = [Reply(start, floor, stop[0] if stop else None)]
        return Rendering(text, replies, set(marks))

    def _opening_end(self, chat: MarkedChat, number: int, context: Context) -> int:
        """Find where the text stops matching the template's generation prompt for this reply."""
        before = chat.messages[:number]
        if before and self._prompts:
            prompt = self._template.render(before, context, prompt=True)
        else:
            reply = {"role": "assistant", "content": REPLY}
            answered = self._template.render([*before, reply], context)
            prompt = answered.partition(REPLY)[0]
        opening, earlier = take_marks(prompt)
        at = 0
        if shared := [mark for mark in earlier if mark.message in chat.by_message]:
            at, opening = chat.by_message[shared[-1].message][-1].at, opening[shared[-1].at :]
        end = at + shared_length(opening, chat.text[at:])
        # <think> and <tool_call> begin alike, but a token belongs whole to one side.
        for token in self._template.tokens.finditer(chat.text, at):
            if token.end() > end:
                return min(end, token.start())
        return end
