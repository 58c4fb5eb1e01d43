"""The rewards that ship with Isotrain. Each is an entry point in the group `isotrain.reward`."""

import functools
import re
from typing import Any

from isotrain import Encoder


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the last reply is the answer, or one of a list of them, apart from space at the ends."""
    return [
        float(_reply(completion).strip() in right) if (right := _spellings(given)) else None
        for completion, given in zip(completions, answer, strict=True)
    ]


def math(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the last reply's result equals the answer. None if the answer cannot be read."""
    from math_verify import parse, verify

    @functools.cache
    def expected(right: str) -> Any:
        text = right.rpartition("####")[2].strip()  # GSM8K's answers end with their result.
        is_marked = "$" in text or "\\boxed" in text
        return parse(text if is_marked else f"${text}$", fallback_mode="no_fallback")

    def score(completion: Any, given: Any) -> float | None:
        if not (golds := list(filter(None, map(expected, _spellings(given))))):
            return None
        result = parse(_reply(completion))
        return float(any(verify(gold, result) for gold in golds))

    return list(map(score, completions, answer))


def pattern(completions: list[Any], trainer_state: Any) -> list[float]:
    """1 if `task.pattern` is found in the last reply. A dot also matches a line feed."""
    wanted = re.compile(trainer_state.task.pattern, re.DOTALL)
    return [float(bool(wanted.search(_reply(completion)))) for completion in completions]


def length(completion_ids: list[list[int]], trainer_state: Any) -> list[float]:
    """DAPO's soft penalty: 0 until the margin before the limit, and -1 at the limit."""
    limit = trainer_state.task.max_completion_length
    margin = trainer_state.task.length_margin or limit / 4
    return [min(0.0, (limit - margin - len(ids)) / margin) for ids in completion_ids]


def _reply(completion: Any) -> str:
    return str(completion[-1]["content"] if isinstance(completion, list) else completion)


def _spellings(answer: Any) -> list[str]:
    """The right replies. A data frame turns 4 into 4.0 where its column has a missing value."""
    if isinstance(answer, list):
        return [spelling for item in answer for spelling in _spellings(item)]
    if not Encoder.is_given(answer):
        return []
    text = str(answer).strip()
    return [text, text.removesuffix(".0")] if re.fullmatch(r"-?\d+\.0", text) else [text]
