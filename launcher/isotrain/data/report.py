"""Writes the notes that tell the user what was found in the data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain.data.findings import EVENTS
from isotrain.data.sources import Source
from isotrain.data.store import Store
from isotrain.quantities import counted, first_of


@dataclass(frozen=True)
class Tokenized:
    source: Source
    store: Store
    facts: dict[str, Any]  # from `Findings.as_facts`
    cached: bool


def event_counts(sources: Sequence[Tokenized]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for source in sources:
        totals.update(source.facts["counts"])
    return {event: totals[event] for event in EVENTS}


def source_notes(tokenized: Tokenized, seq_len: int) -> list[str]:
    source, facts, files = tokenized.source, tokenized.facts, tokenized.store.files
    size = counted(len(tokenized.store.index), "example")
    if len(files) > 1:
        size += f" in {len(files):,} files"
    shapes = "; ".join(facts["shapes"][:4])
    notes = [f"{source.name}: {shapes}, {size}{' (cached)' if tokenized.cached else ''}."]
    notes += source.notes
    for remark, numbers in facts["remarks"].items():
        notes.append(f"{first_of([files[number][0] for number in numbers])}: {remark}.")
    for event, words in EVENTS.items():
        if event in facts["counts"]:
            number, line = facts["first"][event]
            name, unit = files[number]
            notes.append(
                f"{words.format(seq_len=seq_len)}: {facts['counts'][event]:,} "
                f"(the first in {name}, {unit} {line})."
            )
    return notes


def mixture_note(sources: Sequence[Tokenized], sizes: Sequence[int], counts: Sequence[int]) -> str:
    parts = (
        f"{tokenized.source.name} {count / sum(counts):.1%} ({count / max(1, size):.3g} times over)"
        for tokenized, size, count in zip(sources, sizes, counts, strict=True)
    )
    return f"Each epoch mixes {', '.join(parts)}."
