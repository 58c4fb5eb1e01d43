"""Finds the replies in a chat under `model.rules=1`.

A stored run resumes only on the very same labels, so this must not change.
"""

import re
from collections.abc import Sequence

from isotrain.data.encoding.messages import Message
from isotrain.data.encoding.templates import REPLY, Context, Rendering, Reply, Template
from isotrain.data.encoding.vocabulary import NONCE, any_of
from isotrain.errors import UserError

_START, _END, _CALL, _THOUGHT = "1234"
_MARK = re.compile(rf"{NONCE}([1-4])(\d{{7}})\d{{4}}")

Marks = dict[int, list[tuple[str, int]]]  # message -> the kind and position of each mark


class FirstReplyFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        question = [{"role": "user", "content": "Q"}]
        self._prompts = template.render(question, {}, prompt=True) != template.render(question, {})
        middle, last = template.closings([*question, {"role": "assistant", "content": REPLY}])
        ends = (template.tokens.match(middle.lstrip()), template.tokens.search(last))
        self._ends = any_of(found[0] for found in ends if found)

    def locate(self, messages: Sequence[Message], context: Context) -> Rendering:
        text = self._template.render(messages, context)
        # A template that looks at how a message begins or ends may notice a mark there.
        for starts, trimmed in ((True, True), (False, True), (True, False), (False, False)):
            marked = [_marked(m, number, starts, trimmed) for number, m in enumerate(messages)]
            unmarked, marks = _take_marks(self._template.render(marked, context))
            if unmarked == text:
                break
        else:
            raise UserError(
                "the chat template rewrites these messages so that the replies cannot be found. "
                "model.chat_template gives another template."
            )
        replies: dict[int, list[Reply]] = {}
        floor = 0
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or not _is_whole(message, marks.get(number, [])):
                continue
            kind, start = marks[number][0]
            if kind != _START or message["content"][:1].isspace():
                opened = self._opening_end(marked[:number], context, text, marks)
                start = max(floor, min(start, opened))
            later = (found[0][1] for other, found in marks.items() if other > number)
            last = marks[number][-1][1]
            limit = min((at for at in later if at >= last), default=len(text))
            stop = self._ends.search(text, last, limit)
            if stop is None and "tool_calls" in message:
                stop = self._template.special.search(text, last, limit)
            if text[start:last].strip() or "tool_calls" in message:
                floor = stop.end() if stop else limit if "tool_calls" in message else last
                replies[number] = [Reply(start, floor, stop[0] if stop else None)]
        return Rendering(text, replies, set(marks))

    def _opening_end(self, before: list[Message], context: Context, text: str, marks: Marks) -> int:
        """Find where the text stops matching the template's generation prompt for `before`."""
        if before and self._prompts:
            prompt = self._template.render(before, context, prompt=True)
        else:
            reply = {"role": "assistant", "content": REPLY}
            answered = self._template.render([*before, reply], context)
            prompt = answered.partition(REPLY)[0]
        prompt, earlier = _take_marks(prompt)
        at, opening = 0, prompt
        if shared := earlier.keys() & marks.keys():
            number = max(shared, key=lambda number: earlier[number][-1][1])
            at, opening = marks[number][-1][1], prompt[earlier[number][-1][1] :]
        pairs = enumerate(zip(opening, text[at:], strict=False))
        end = at + next((place for place, (a, b) in pairs if a != b), len(opening))
        # <think> and <tool_call> begin alike, but a token belongs whole to one side.
        for token in self._template.tokens.finditer(text, at):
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
