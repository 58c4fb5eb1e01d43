"""Counts whole entities, as the CoNLL shared tasks do."""

import re
from collections.abc import Sequence
from typing import Any

_PREFIXED = re.compile(r"[BIESLU](-.+)?")
_AS_IOBES = {"L": "E", "U": "S"}  # BILOU's letters, which seqeval's default mode would misread


def entity_counts(
    labels: list[list[int]], predicted: list[list[int]], names: Sequence[str]
) -> dict[str, int]:
    """Nothing is counted if the tags mark no spans, as parts of speech do not."""
    if not all(name == "O" or _PREFIXED.fullmatch(name) for name in names):
        return {}
    from seqeval.metrics.sequence_labeling import get_entities

    tags = [_AS_IOBES.get(name[0], name[0]) + name[1:] for name in names]

    def entities(lines: list[list[int]]) -> set[Any]:
        by_word = [
            [tags[tag] for tag, label in zip(line, wanted, strict=True) if label >= 0]
            for line, wanted in zip(lines, labels, strict=True)
        ]
        return set(get_entities(by_word))

    actual, named = entities(labels), entities(predicted)
    return {"found": len(actual & named), "actual": len(actual), "predicted": len(named)}
