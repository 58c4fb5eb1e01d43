"""The tokens that `model.add_tokens` adds, and those that a run still lacks."""

import re
from collections.abc import Sequence
from typing import Any

from isotrain.support.errors import UserError

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Under this key in tokenizer_config.json, an export lists the tokens that its run added.
ADDED_BEFORE = "isotrain_added_tokens"

_RANGE = re.compile(r"\{(\d{1,5})\.\.(\d{1,5})\}")


def tokens_to_add(patterns: Sequence[str]) -> list[str]:
    """Expand each range in `model.add_tokens`, such as `<extra_id_{0..99}>`."""
    tokens: list[str] = []
    for pattern in patterns:
        if not pattern.strip():
            raise UserError("model.add_tokens holds an empty token. Remove it.")
        if found := _RANGE.search(pattern):
            first, last = sorted(map(int, found.groups()))
            before, after = pattern[: found.start()], pattern[found.end() :]
            tokens += [f"{before}{number}{after}" for number in range(first, last + 1)]
        else:
            tokens.append(pattern)
    return list(dict.fromkeys(tokens))


def all_added_tokens(patterns: Sequence[str], tokenizer: Any) -> list[str]:
    """Include the tokens that an earlier run added, so that they stay tokens in the data."""
    earlier = tokenizer.init_kwargs.get(ADDED_BEFORE, []) if tokenizer is not None else []
    return list(dict.fromkeys([*earlier, *tokens_to_add(patterns)]))


def add_tokens_override(tokens: Sequence[str]) -> str:
    """Return the override that adds these tokens, quoted for a shell."""
    return "'model.add_tokens=[" + ",".join(f'"{token}"' for token in tokens) + "]'"


def missing_chatml_tokens(tokenizer: Any) -> list[str]:
    known = tokenizer.get_added_vocab()
    return [token for token in CHATML_TOKENS if token not in known]
