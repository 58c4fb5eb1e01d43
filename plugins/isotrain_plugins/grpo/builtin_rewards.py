"""The rewards that ship with Isotrain. Each is an entry point in the group `isotrain.reward`."""

import re
from typing import Any


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the last reply is the answer, apart from space at their ends."""
    return [
        None if _is_blank(right) else float(_reply(completion).strip() == str(right).strip())
        for completion, right in zip(completions, answer, strict=True)
    ]


def math(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the last reply's result equals the answer. None if the answer cannot be read."""
    from math_verify import parse, verify

    def expected(right: Any) -> Any:
        text = str(right).rpartition("####")[2].strip()  # GSM8K's answers end with their result.
        is_marked = "$" in text or "\\boxed" in text
        return parse(text if is_marked else f"${text}$", fallback_mode="no_fallback")

    parsed = {str(right): expected(right) for right in answer if not _is_blank(right)}
    return [
        float(verify(gold, parse(_reply(completion)))) if (gold := parsed.get(str(right))) else None
        for completion, right in zip(completions, answer, strict=True)
    ]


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


def _is_blank(answer: Any) -> bool:
    return answer is None or not str(answer).strip()
