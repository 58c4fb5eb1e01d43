"""The tokenizing and labelling that every shape shares, built-in or not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.data.encoding.chats import ChatEncoder
from isotrain.data.encoding.messages import Turn, as_messages, read_history, read_tools, read_turns
from isotrain.data.encoding.values import as_list, as_text, is_blank, is_given, optional_text
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.findings import Findings
from isotrain.data.images.image_file import ImageFile
from isotrain.data.images.placement import listed_images, with_images
from isotrain.data.images.vision import Vision, why_no_images
from isotrain.data.rows import IGNORE, Ints, Row
from isotrain.data.settings import DataSettings
from isotrain.support.errors import UserError

Variables = dict[str, Any] | None


class Encoder:
    """What a `Shape` encodes a record with. Its public methods and properties are public API.

    An example that comes out longer than `seq_len` is truncated and counted afterwards.
    """

    def __init__(
        self,
        settings: DataSettings,
        vocabulary: Vocabulary | None,
        findings: Findings,
        prefix: str,
        vision: Vision | None = None,
        files: Sequence[str] = ("",),
    ) -> None:
        self._vision, self._files = vision, files
        self._settings, self._findings, self._prefix = settings, findings, prefix
        self._maybe_vocabulary = vocabulary
        self.features_found: set[tuple[int, str]] = set()  # each a file's number and a feature
        self.features_denied: set[tuple[int, str]] = set()
        self.unread: dict[str, Any] = {}  # The record's columns that its shape does not take.
        self.record: dict[str, Any] = {}  # All the record's columns, under the file's own names.

    @property
    def seq_len(self) -> int:
        return self._settings.seq_len

    @property
    def encoder_decoder(self) -> bool:
        return self._settings.task.encoder_decoder

    @property
    def has_chat_template(self) -> bool:
        return bool(self._vocabulary.tokenizer.chat_template)

    def tokens(self, text: str) -> Ints:
        """The text's token ids, not truncated and without special tokens."""
        return self._tokens(as_text(text, "text"), None)

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        return self._vocabulary.input_frame

    def tokens_with_spans(self, text: str) -> tuple[Ints, Ints]:
        """As `tokens`, and where in the text each token starts and ends."""
        if not self._vocabulary.fast:
            raise UserError("this tokenizer cannot say where its tokens are. Use a fast one.")
        backend = self._vocabulary.backend_for([text])
        encoding = backend.encode(as_text(text, "text"), add_special_tokens=False)
        return _joined(encoding.ids), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    @staticmethod
    def as_text(value: Any, column: str) -> str:
        """A column's text. A number counts as it was written, and anything else is refused."""
        return as_text(value, column)

    def text(self, text: str) -> Row:
        """A document for a decoder, ended with EOS and trained throughout."""
        if self.encoder_decoder:
            raise UserError("an encoder-decoder needs a source and a target, and this is one text.")
        ids = self._with_eos(self._with_bos(self._tokens(as_text(text, "text"), self.seq_len)))
        return Row(ids, ids)

    def framed(self, text: str, second: Any = None) -> Ints:
        """The ids that the tokenizer itself gives a text, or a pair of texts.

        Truncation keeps the special tokens, and shortens the longer text.
        """
        ids = self._tokens(self.prefixed(as_text(text, "text")), self.seq_len)
        between: list[int] = []
        if is_blank(second):
            (before, after), other = self._vocabulary.input_frame, ids[:0]
        else:
            before, between, after = self._vocabulary.pair_frame
            other = self._tokens(as_text(second, "text_pair"), self.seq_len)
        room = max(0, self.seq_len - len(before) - len(between) - len(after))
        if len(ids) + len(other) > room:
            self._findings.count("truncated")
        half = (room + 1) // 2 if len(ids) > len(other) else room // 2
        ids = ids[: max(half, room - len(other))]
        return _joined(before, ids, between, other[: room - len(ids)], after)

    def pair(
        self,
        prompt: Any,
        completion: Any,
        tools: Any = None,
        *,
        variables: Variables = None,
        images: Any = None,
        system: Any = None,
        history: Any = None,
    ) -> Row:
        """A prompt and its completion, of which only the completion and its EOS are trained.

        They form a chat if either is a list of messages, or if this record or another of its file
        has more than text. `history` lists earlier exchanges, each as [prompt, reply].
        """
        lead, earlier = optional_text(system, "system"), read_history(history)
        has_messages = isinstance(prompt, list) or isinstance(completion, list)
        needs_template = bool(listed_images(images) or variables or is_given(tools))
        if has_messages or self._goes_into_template(needs_template, bool(lead or earlier)):
            if not has_messages:
                prompt = self.prefixed(as_text(prompt, "prompt"))
            before = read_turns(as_messages(earlier), "history")
            before += _as_turns(prompt, "prompt", "user")
            context = [replace(turn, weight=0) for turn in _with_system(before, lead, "prompt")]
            reply = _as_turns(completion, "completion", "assistant")
            return self._chat([*context, *reply], tools, "completion", variables, images)
        prompt = paragraphs(lead, *chain(*earlier), self.prefixed(as_text(prompt, "prompt")))
        completion = as_text(completion, "completion")
        if self.encoder_decoder:
            row = self._source_and_target(prompt, completion)
        else:
            row = self._continuation(prompt, completion)
        if completion.strip():
            return row
        self._findings.count("empty_answers")
        return Row(row.input_ids, np.full_like(row.labels, IGNORE))

    def chat(
        self,
        messages: Any,
        tools: Any = None,
        *,
        system: Any = None,
        column: str = "messages",
        variables: Variables = None,
        images: Any = None,
    ) -> Row:
        """A chat in the model's template. The assistant's turns are trained, with their ends.

        `system` goes before the messages, and `column` is their name in a refusal. The template
        also gets the `variables`, such as `documents` or `enable_thinking`. `images` is a column of
        paths or bytes, for the places that the messages mark, or else for the first question.
        """
        turns = _with_system(read_turns(messages, column), optional_text(system, "system"), column)
        return self._chat(turns, tools, column, variables, images)

    @staticmethod
    def is_given(value: Any) -> bool:
        """Whether a column has a value, and not one of the ways in which files leave it empty."""
        return is_given(value)

    def messages(self, value: Any, column: str) -> list[Any]:
        """A column's list of messages, which a table may hold as JSON."""
        return as_list(value, column)

    def prefixed(self, prompt: str) -> str:
        """The prompt after `data.prefix`. `pair` applies it to a text prompt itself."""
        self._findings.options_used.add("prefix")
        return self._prefix + prompt

    def option(self, name: str) -> Any:
        """A setting such as `prompt_format` or `input_separator`, which then counts as used."""
        self._findings.options_used.add(name)
        return getattr(self._settings, name)

    def note(self, text: str) -> None:
        """Tell the user something about the file being read, once however often it is called."""
        self._findings.remark(text)

    def any_record_has(self, feature: str, this_one: bool) -> bool:
        """Whether this record or another of its file has the feature, whatever their order."""
        key = self._findings.place[0], feature
        if this_one:
            self.features_found.add(key)
        elif key not in self.features_found:
            self.features_denied.add(key)
        return key in self.features_found

    @property
    def must_read_again(self) -> bool:
        """Whether `any_record_has` has denied a feature that a later record turned out to have."""
        return bool(self.features_found & self.features_denied)

    def _goes_into_template(self, needs_template: bool, has_context: bool) -> bool:
        """All the text prompts of a file take the same form, so that the model learns only one."""
        templated = needs_template or (
            has_context and not self.encoder_decoder and self.has_chat_template
        )
        if templated:
            self.note("its prompts go into the chat template, since some have more than text")
        return self.any_record_has("a templated prompt", templated)

    @property
    def _vocabulary(self) -> Vocabulary:
        if self._maybe_vocabulary is None:
            raise UserError(
                "this is text, and the model's folder holds no tokenizer. Name one with "
                'model.tokenizer=ID_OR_FOLDER or model.tokenizer=bytes, or give "input_ids".'
            )
        return self._maybe_vocabulary

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._vocabulary, self._findings, self._settings)

    @cached_property
    def _image_chats(self) -> ChatEncoder:
        assert self._vision
        vocabulary = self._vocabulary.with_template(self._vision.chat_template)
        return ChatEncoder(vocabulary, self._findings, self._settings, self._vision)

    def _chat(
        self, turns: list[Turn], tools: Any, column: str, variables: Variables, images: Any
    ) -> Row:
        if self.encoder_decoder:
            raise UserError('an encoder-decoder takes "source" and "target" text, and not chats.')
        if not any(turn.message["role"] == "assistant" for turn in turns):
            raise UserError(f'"{column}" has no assistant turn, so there is nothing to train on.')
        context = dict(variables or {})
        functions = context.pop("functions", None)  # OpenAI's older name for tools
        if schemas := read_tools(tools) + read_tools(functions):
            context["tools"] = schemas
        if not ((listed := listed_images(images)) or any(turn.parts for turn in turns)):
            return self._chats.encode(turns, context)
        if not self._vision:
            raise UserError(f'"{column}" has an image, and {why_no_images(self._settings.task)}.')
        turns, values = with_images(turns, listed)
        folder = Path(self._files[self._findings.place[0]]).parent
        found = [ImageFile.found(value, folder) for value in values]
        return self._image_chats.encode(turns, context, found)

    def _tokens(self, text: str, enough: int | None, *, target: bool = False) -> Ints:
        self._count_control_tokens(text)
        return self._vocabulary.encode(text, enough, target=target)

    def _count_control_tokens(self, text: str) -> None:
        typed = self._vocabulary.typed_special.findall(text)
        self._findings.count("typed_control_tokens", len(typed))

    def _with_bos(self, ids: Ints) -> Ints:
        before = self._vocabulary.input_frame[0]
        return ids if ids[: len(before)].tolist() == before else _joined(before, ids)

    def _with_eos(self, ids: Ints) -> Ints:
        ending = self._vocabulary.ending
        self._findings.stop_ids.update(ending[-1:])
        return ids if ids[len(ids) - len(ending) :].tolist() == ending else _joined(ids, ending)

    def _continuation(self, prompt: str, completion: str) -> Row:
        """The prompt gets the tokens that it has at inference, when no completion follows it."""
        encode = self._vocabulary.encode
        context = self._tokens(prompt, self.seq_len)
        self._count_control_tokens(completion)
        # Alone, a completion may get the space that SentencePiece puts at the start of a text.
        for lead in (prompt, "\n", ""):
            lead_ids = context if lead is prompt else encode(lead)
            ids = encode(lead + completion, self.seq_len + 8)
            if np.array_equal(ids[: len(lead_ids)], lead_ids):
                break
        rest = ids[len(lead_ids) :]
        context, rest = self._with_bos(context), self._with_eos(rest)
        return Row(_joined(context, rest), _joined([IGNORE] * len(context), rest))

    def _source_and_target(self, source: str, target: str) -> Row:
        vocabulary = self._vocabulary
        sides, truncated = [], False
        for ids, (before, after) in (
            (self._tokens(source, self.seq_len), vocabulary.input_frame),
            (self._tokens(target, self.seq_len, target=True), vocabulary.target_frame),
        ):
            room = max(0, self.seq_len - len(before) - len(after))
            truncated |= len(ids) > room
            sides.append(_joined(before, ids[:room], after))
        if truncated:
            self._findings.count("truncated")
        self._findings.stop_ids.update(vocabulary.ending[-1:])
        return Row(sides[0], sides[1])


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_system(turns: list[Turn], system: str, column: str) -> list[Turn]:
    if not system:
        return turns
    if not turns or turns[0].message["role"] != "system":
        return [Turn({"role": "system", "content": system}, None), *turns]
    if turns[0].message["content"] != system:
        raise UserError(f'"system" and "{column}" give two system messages. Remove one.')
    return turns


def _as_turns(value: Any, column: str, role: str) -> list[Turn]:
    messages = value if isinstance(value, list) else [{"role": role, "content": value}]
    return read_turns(messages, column)


def _joined(*parts: Ints | list[int]) -> Ints:
    return np.concatenate([np.asarray(part, np.int64) for part in parts])
