"""Renders a few trial chats, to learn what a chat template accepts and how it ends a turn."""

import json
from typing import Any

from isotrain.data.encoding.messages import REASONING_KEYS, Message, Turn
from isotrain.data.encoding.templates import REPLY, Template, shared_length
from isotrain.data.encoding.vocabulary import NONCE
from isotrain.support.errors import UserError

_WORDS = f"{NONCE}5"
_OBJECT = {"key": _WORDS}
_ID = "call00000"  # Mistral's template demands nine characters


class TemplateCapabilities:
    """Which forms of a message the template can write, and the tokens with which it ends one."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._lead: list[Message] = []
        parts = [{"type": "text", "text": _WORDS}]
        asked = [{"role": "user", "content": content} for content in (parts, _WORDS)]
        if not any(map(self._trial, asked)):
            self._lead = [{"role": "system", "content": "S"}]  # Some templates demand this.
        listed, plain = map(self._trial, asked)
        garbled = str(parts[0]) in listed or json.dumps(parts[0]) in listed
        self._takes_parts = _WORDS in listed and not garbled
        self._needs_parts = self._takes_parts and _WORDS not in plain
        question, reply = self.said("user", "Q"), self.said("assistant", REPLY)
        prompted, bare = self._trial(question, prompt=True), self._trial(question)
        self.prompts = prompted != bare
        self.prompt = prompted[shared_length(prompted, bare) :]  # the generation prompt
        self._learn_forms(question, reply)
        self._learn_ends(question, reply)

    def fitted(self, turn: Turn) -> Message:
        """Return the message as it was saved, converting only what the template cannot take."""
        message, saved = dict(turn.message), turn.saved
        message |= {key: value for key, value in saved.items() if key not in message}
        if saved.get("role") == "developer" and self._takes_developer:
            message["role"] = "developer"
        content = saved.get("content")
        if turn.pieces:
            message["content"] = [
                {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
                for piece in turn.pieces
                if piece
            ]
        elif self._writes(content, message["role"]):
            message["content"] = content
            if isinstance(content, list) and not saved.keys() & REASONING_KEYS:
                message.pop("reasoning_content", None)  # it came from these parts
        elif self._needs_parts:
            message["content"] = self.said("", message["content"])["content"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(self._fitted_call, calls, turn.saved_functions))
            if content is None and not turn.message["content"] and self._takes_no_content:
                message["content"] = None
        return message

    def _writes(self, content: Any, role: str) -> bool:
        if isinstance(content, dict):
            return role == "tool" and self._takes_results
        if not isinstance(content, list) or not content:
            return False
        kinds = ["text"] * self._takes_parts + ["thinking"] * self._takes_thinking_parts
        return all(
            isinstance(part, dict) and part.get("type") in kinds and part.get(part["type"])
            for part in content
        )

    def _fitted_call(self, call: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        function = saved | call["function"] if "name" in saved else dict(call["function"])
        if self._takes_text_arguments and isinstance(saved.get("arguments"), str):
            function["arguments"] = saved["arguments"]
        needs_text = self._takes_text_arguments and not self._takes_objects
        if needs_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return call | {"function": function}

    def _learn_forms(self, question: Message, reply: Message) -> None:
        def writes(*messages: Message) -> bool:
            return _WORDS in self._trial(*messages)

        self._takes_developer = writes(self.said("developer", _WORDS), question, reply)
        thinking = [{"type": "thinking", "thinking": _WORDS}, {"type": "text", "text": REPLY}]
        self._takes_thinking_parts = self._takes_parts and writes(
            question, reply | {"content": thinking}
        )
        self._learn_calls(question)

    def _learn_calls(self, question: Message) -> None:
        def written(arguments: Any, content: Any) -> str:
            text = self._trial(question, _call(arguments, content))
            return text if _WORDS in text and str(_OBJECT) not in text else ""

        text, empty = json.dumps(_OBJECT), self.said("", "")["content"]
        bare = written(_OBJECT, None) or written(text, None)
        self._takes_no_content = bool(bare) and "None" not in bare
        content = None if self._takes_no_content else empty
        as_object, as_text = written(_OBJECT, content), written(text, content)
        self._takes_objects = bool(as_object)
        # Given arguments as JSON text, a template may quote them again or use another format.
        self._takes_text_arguments = text in as_text and as_object in ("", as_text)
        self._calling = _call(_OBJECT if as_object else text, content)
        self._result = self.said("tool", REPLY) | {"name": "f", "tool_call_id": _ID}
        answered = self._trial(question, self._calling, self._result | {"content": {"a": REPLY}})
        self._takes_results = REPLY in answered and str({"a": REPLY}) not in answered

    def _learn_ends(self, question: Message, reply: Message) -> None:
        tokens = self._template.tokens
        middle, last = self._template.closings([*self._lead, question, reply])
        # Some templates, such as GLM's, end a turn only by opening the next.
        open_ended = not tokens.search(last)
        first = (tokens.match(middle.lstrip()), tokens.search(last))
        self.ends = self._last_shared(middle, last) or {found[0] for found in first if found}

        last = self._trial(question, self._calling).rpartition(_WORDS)[2]
        answered = self._trial(question, self._calling, self._result)
        middle = answered.rpartition(_WORDS)[2].partition(REPLY)[0] if REPLY in answered else last
        self.result_opening = middle[shared_length(middle, last) :]
        if self.ends.isdisjoint(tokens.findall(middle)):  # A tool call ends with another token.
            opener = tokens.findall(self.result_opening)[:1]
            self.ends |= set(opener) if open_ended else self._last_shared(middle, last)

        # Tokens between a reply's reasoning and its answer must not become stop tokens.
        reasoned = self._trial(question, reply | {"reasoning_content": _WORDS})
        between = reasoned.partition(_WORDS)[2].rpartition(REPLY)[0]
        self.inner = set(tokens.findall(between))

    def _last_shared(self, middle: str, last: str) -> set[str]:
        """Find the last token that follows a reply both in mid-chat and at the end of a chat."""
        in_middle, at_end = map(self._template.tokens.findall, (middle, last))
        shared = at_end[: shared_length(in_middle, at_end)]
        if self._template.eos in shared:
            return {str(self._template.eos)}
        # A template that ignores the request for a prompt may write one after every chat.
        special = [token for token in shared if self._template.special.fullmatch(token)]
        return set(shared[-1:] if self.prompts else (special or shared)[:1])

    def said(self, role: str, text: str) -> Message:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if self._needs_parts else text}

    def _trial(self, *messages: Message, prompt: bool = False) -> str:
        """Render these messages, or return "" if the template refuses them."""
        context = self._template.trial_context
        try:
            return self._template.render([*self._lead, *messages], context, prompt=prompt)
        except UserError:
            return ""


def _call(arguments: Any, content: Any) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
