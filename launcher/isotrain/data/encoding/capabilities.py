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
        self._preamble: list[Message] = []
        parts = [{"type": "text", "text": _WORDS}]
        asked = [{"role": "user", "content": content} for content in (parts, _WORDS)]
        if not any(map(self._trial, asked)):
            self._preamble = [{"role": "system", "content": "S"}]  # Some templates demand this.
        listed, plain = map(self._trial, asked)
        garbled = str(parts[0]) in listed or json.dumps(parts[0]) in listed
        self._takes_parts = _WORDS in listed and not garbled
        self._needs_parts = self._takes_parts and _WORDS not in plain
        question, reply = self.message("user", "Q"), self.message("assistant", REPLY)
        prompted, bare = self._trial(question, prompt=True), self._trial(question)
        self.has_generation_prompt = prompted != bare
        self.generation_prompt = prompted[shared_length(prompted, bare) :]
        self._probe_content(question, reply)
        self._probe_tool_calls(question)
        self._find_stop_tokens(question, reply)

    def adapted(self, turn: Turn) -> Message:
        """Return the message as it was saved, converting only what the template cannot take."""
        message, saved = dict(turn.message), turn.saved
        message |= {key: value for key, value in saved.items() if key not in message}
        if saved.get("role") == "developer" and self._takes_developer:
            message["role"] = "developer"
        content = saved.get("content")
        if turn.parts:
            message["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in turn.parts
                if part
            ]
        elif self._takes_content(content, message["role"]):
            message["content"] = content
            if isinstance(content, list) and not saved.keys() & REASONING_KEYS:
                message.pop("reasoning_content", None)  # it came from these parts
        elif self._needs_parts:
            message["content"] = self.message("", message["content"])["content"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(self._adapted_call, calls, turn.saved_functions))
            if content is None and not turn.message["content"] and self._takes_no_content:
                message["content"] = None
        return message

    def _takes_content(self, content: Any, role: str) -> bool:
        if isinstance(content, dict):
            return role == "tool" and self._takes_results
        if not isinstance(content, list) or not content or not self._takes_parts:
            return False
        kinds = ["text", "thinking"] if self._takes_thinking_parts else ["text"]
        return all(
            isinstance(part, dict) and part.get("type") in kinds and part.get(part["type"])
            for part in content
        )

    def _adapted_call(self, call: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        function = saved | call["function"] if "name" in saved else dict(call["function"])
        if self._takes_text_arguments and isinstance(saved.get("arguments"), str):
            function["arguments"] = saved["arguments"]
        needs_text = self._takes_text_arguments and not self._takes_objects
        if needs_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return call | {"function": function}

    def _probe_content(self, question: Message, reply: Message) -> None:
        def writes(*messages: Message) -> bool:
            return _WORDS in self._trial(*messages)

        self._takes_developer = writes(self.message("developer", _WORDS), question, reply)
        thinking = [{"type": "thinking", "thinking": _WORDS}, {"type": "text", "text": REPLY}]
        self._takes_thinking_parts = self._takes_parts and writes(
            question, reply | {"content": thinking}
        )

    def _probe_tool_calls(self, question: Message) -> None:
        def written(arguments: Any, content: Any) -> str:
            text = self._trial(question, _call(arguments, content))
            return text if _WORDS in text and str(_OBJECT) not in text else ""

        text, empty = json.dumps(_OBJECT), self.message("", "")["content"]
        bare = written(_OBJECT, None) or written(text, None)
        self._takes_no_content = bool(bare) and "None" not in bare
        content = None if self._takes_no_content else empty
        as_object, as_text = written(_OBJECT, content), written(text, content)
        self._takes_objects = bool(as_object)
        # Given arguments as JSON text, a template may quote them again or use another format.
        self._takes_text_arguments = text in as_text and as_object in ("", as_text)
        self._call_message = _call(_OBJECT if as_object else text, content)
        self._result_message = self.message("tool", REPLY) | {"name": "f", "tool_call_id": _ID}
        object_result = self._result_message | {"content": {"a": REPLY}}
        answered = self._trial(question, self._call_message, object_result)
        self._takes_results = REPLY in answered and str({"a": REPLY}) not in answered

    def _find_stop_tokens(self, question: Message, reply: Message) -> None:
        tokens = self._template.tokens
        middle, last = self._template.closings([*self._preamble, question, reply])
        # Some templates, such as GLM's, end a turn only by opening the next.
        open_ended = not tokens.search(last)
        first = (tokens.match(middle.lstrip()), tokens.search(last))
        self.stop_tokens = self._last_shared(middle, last) or {found[0] for found in first if found}

        last = self._trial(question, self._call_message).rpartition(_WORDS)[2]
        answered = self._trial(question, self._call_message, self._result_message)
        middle = answered.rpartition(_WORDS)[2].partition(REPLY)[0] if REPLY in answered else last
        self.result_opening = middle[shared_length(middle, last) :]
        # A tool call may end with another token than a reply does.
        if self.stop_tokens.isdisjoint(tokens.findall(middle)):
            opener = tokens.findall(self.result_opening)[:1]
            self.stop_tokens |= set(opener) if open_ended else self._last_shared(middle, last)

        # Tokens between a reply's reasoning and its answer must not become stop tokens.
        reasoned = self._trial(question, reply | {"reasoning_content": _WORDS})
        between = reasoned.partition(_WORDS)[2].rpartition(REPLY)[0]
        self.inner_tokens = set(tokens.findall(between))

    def _last_shared(self, middle: str, last: str) -> set[str]:
        """Find the last token that follows a reply both in mid-chat and at the end of a chat."""
        in_middle, at_end = map(self._template.tokens.findall, (middle, last))
        shared = at_end[: shared_length(in_middle, at_end)]
        if self._template.eos in shared:
            return {str(self._template.eos)}
        # A template that ignores add_generation_prompt may write that prompt after every chat.
        special = [token for token in shared if self._template.special.fullmatch(token)]
        return set(shared[-1:] if self.has_generation_prompt else (special or shared)[:1])

    def message(self, role: str, text: str) -> Message:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if self._needs_parts else text}

    def _trial(self, *messages: Message, prompt: bool = False) -> str:
        """Render these messages, or return "" if the template refuses them."""
        context = self._template.trial_context
        try:
            return self._template.render([*self._preamble, *messages], context, prompt=prompt)
        except UserError:
            return ""


def _call(arguments: Any, content: Any) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
