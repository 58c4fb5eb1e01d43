"""Turns text into token ids. A control token that is typed in the data stays text."""

import copy
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from isotrain.data.rows import Ints

# Digits pass unchanged through templates' filters and tokenizers' normalizers.
NONCE = "8071946253391726"

_CHARACTERS_PER_TOKEN = 16


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these texts; with none, it matches nothing."""
    ordered = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


def alias_of(token_id: int) -> str:
    return f"<{NONCE}{token_id}>"


def tokenizer_identity(tokenizer: Any) -> Any:
    """All that can change a tokenizer's output, for the cache key. Its path is left out."""
    if tokenizer is None:
        return None
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        simple = (bool, int, type(None))
        options = {k: v for k, v in tokenizer.init_kwargs.items() if isinstance(v, simple)}
        rules = json.dumps(
            [type(tokenizer).__name__, options, tokenizer.get_vocab()], sort_keys=True
        )
    digest = xxhash.xxh3_128_hexdigest(rules.encode())
    return [digest, tokenizer.special_tokens_map, tokenizer.chat_template]


class Vocabulary:
    def __init__(self, tokenizer: Any, added: Sequence[str], parse_special_tokens: bool) -> None:
        self.tokenizer, self._options = tokenizer, (added, parse_special_tokens)
        self.fast = hasattr(tokenizer, "backend_tokenizer")
        self.eos: int | None = tokenizer.eos_token_id
        tokens = tokenizer.added_tokens_decoder
        template = str(tokenizer.chat_template or "")
        named = {value for value in tokenizer.special_tokens_map.values() if isinstance(value, str)}
        self.ids = {token.content: number for number, token in tokens.items()}
        self.special = {token.content for token in tokens.values() if token.special}
        # Tokens that give a chat its structure: the special ones, and those such as <think>.
        self.structural = self.special | {t for t in self.ids if t.strip() and t in template}
        # A token from model.add_tokens is meant for the data, unless it is the template's or EOS.
        typeable = {token for token in added if token not in template and token not in named}
        # A single character, such as "!" for a pad token, has no other spelling.
        guarded = {token for token in self.structural - typeable if len(token) > 1}
        self.guarded = frozenset() if parse_special_tokens else frozenset(guarded)
        self.typed_special = any_of(self.guarded & self.special)
        self._backends: dict[frozenset[str], Any] = {}

    def with_template(self, template: Any) -> "Vocabulary":
        if template in (None, self.tokenizer.chat_template):
            return self
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        return Vocabulary(tokenizer, *self._options)

    @cached_property
    def unknown(self) -> int | None:
        """The id of unknown text. Byte-level tokenizers have none, and name their EOS instead."""
        tokenizer = self.tokenizer
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        return None if tokenizer.unk_token_id in others else tokenizer.unk_token_id

    @cached_property
    def input_frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after an input, such as BOS."""
        return self._frame("text")

    @cached_property
    def target_frame(self) -> tuple[list[int], list[int]]:
        """What goes before and after an encoder-decoder's target, which needs a stop token."""
        before, after = self._frame("text_target")
        return before, after or self.ending

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        """What goes before, between and after the two texts of a pair."""
        pair = self.tokenizer("a", "b", return_special_tokens_mask=True)
        ids, marks = pair["input_ids"], pair["special_tokens_mask"]
        text_at = [at for at, is_special in enumerate(marks) if not is_special]
        first = len(self.encode("a"))
        between = ids[text_at[first - 1] + 1 : text_at[first]]
        return ids[: text_at[0]], between, ids[text_at[-1] + 1 :]

    @property
    def ending(self) -> list[int]:
        return self.input_frame[1] if self.eos is None else [self.eos]

    def _frame(self, side: str) -> tuple[list[int], list[int]]:
        bare = self.tokenizer(**{side: "a"}, add_special_tokens=False)["input_ids"]
        framed = self.tokenizer(**{side: "a"})["input_ids"]
        at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        return framed[:at], framed[at + len(bare) :]

    def encode(self, text: str, enough: int | None = None, *, target: bool = False) -> Ints:
        """Encode without special tokens. A long text may be cut off after `enough` tokens."""
        if self.fast:
            ids = head_of(self.backend_for([text]), text, enough).ids
        else:
            ids = self.tokenizer(
                **{"text_target" if target else "text": text},
                add_special_tokens=False,
                split_special_tokens=bool(self.typed_special.search(text)),
                verbose=False,
            )["input_ids"]
        return np.array(ids, np.int64)

    def backend_for(self, texts: Iterable[str]) -> Any:
        typed = any(map(self.typed_special.search, texts))
        return self.backend(self.guarded & self.special if typed else frozenset())

    def backend(self, renamed: frozenset[str]) -> Any:
        """A backend in which the `renamed` tokens keep their ids but match only their aliases.

        The library's `split_special_tokens` is not enough: T5's vocabulary spells `</s>` as an
        ordinary token too, and a chat needs the template's tokens and the typed ones in one text.
        """
        if renamed not in self._backends:
            from tokenizers import Tokenizer

            rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
            rules.update(truncation=None, padding=None, post_processor=None)
            if rules["model"].get("dropout"):
                rules["model"]["dropout"] = None
            if renamed:
                _rename(rules, {token: alias_of(self.ids[token]) for token in renamed})
            self._backends[renamed] = Tokenizer.from_str(json.dumps(rules))
        return self._backends[renamed]


def head_of(backend: Any, text: str, enough: int | None) -> Any:
    """Encode the text, or a prefix of it whose first `enough` tokens are those of the whole."""
    size = len(text) if enough is None else max(enough * _CHARACTERS_PER_TOKEN, 1 << 14)
    while True:
        encoding = backend.encode(text[:size], add_special_tokens=False)
        if enough is None or size >= len(text) or len(encoding) > enough + 256:
            return encoding
        size *= 4


def _rename(rules: dict[str, Any], names: dict[str, str]) -> None:
    for token in rules["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = rules["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): id_ for token, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))
        ]
