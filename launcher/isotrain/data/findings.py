"""Counts and remarks from tokenizing a source. They are cached with its tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

MOST_FAULTS = 100  # bad records that a cache entry lists; all are counted

# The names are keys of summary.json.
EVENTS = {
    "truncated": "Records cut short at data.seq_len={seq_len}",
    "too_long": "Records left out by data.drop_long, as longer than data.seq_len={seq_len}",
    "bad_records": "Bad records, skipped by data.on_error=skip",
    "unlabelled": "Examples with no token to train on",
    "left_out": "Records left out, since they teach nothing within data.seq_len={seq_len}",
    "unknown_tokens": "Pieces of text that the tokenizer can only write as its unknown token",
    "typed_control_tokens": (
        "Control tokens typed in the data, which stay text unless data.parse_special_tokens=true"
    ),
    "dropped_turns": (
        "Assistant turns, such as tool calls, that the chat template drops, left unlabelled"
    ),
    "dropped_messages": "Other messages that the chat template drops",
    "dropped_tool_lists": "Chats whose list of tools the chat template drops",
    "dropped_documents": "Chats whose documents the chat template drops",
    "dropped_reasoning": "Replies whose reasoning the chat template drops",
    "dropped_words": "Tool calls whose accompanying text the chat template drops",
    "other_roles": "Messages whose role is not system, user, assistant or tool, left unlabelled",
    "empty_answers": "Empty answers, left unlabelled",
    "empty_documents": "Empty texts, skipped",
    "weighted_prompts": "Messages of weight 1 that are not the assistant's, and are not trained",
}


@dataclass
class Findings:
    place: tuple[int, int] = (0, 1)  # the file and line being read
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[int, int]] = field(default_factory=dict)
    remarks: dict[str, list[int]] = field(default_factory=dict)  # each with its files
    shapes: dict[str, None] = field(default_factory=dict)  # descriptions, in order
    options_used: set[str] = field(default_factory=set)
    stop_ids: set[int] = field(default_factory=set)
    inner_ids: set[int] = field(default_factory=set)  # control tokens within replies
    image_tokens: int = 0  # the most in one example
    faults: list[tuple[int, int, str]] = field(default_factory=list)  # each with its file and line

    def skip(self, line: int, fault: str) -> None:
        self.count("bad_records", place=(self.place[0], line))
        if len(self.faults) < MOST_FAULTS:
            self.faults.append((self.place[0], line, fault))

    def count(self, event: str, times: int = 1, place: tuple[int, int] | None = None) -> None:
        if times:
            place = place or self.place
            self.counts[event] += times
            self.first[event] = min(self.first.get(event, place), place)

    def remark(self, text: str) -> None:
        files = self.remarks.setdefault(text, [])
        if self.place[0] not in files[-1:]:
            files.append(self.place[0])

    def take(self) -> "Findings":
        """Return what was found so far, and start anew at the same place."""
        taken = replace(self)
        vars(self).update(vars(Findings(self.place)))
        return taken

    def add(self, other: "Findings") -> None:
        """Add what another process found in encoding the current record."""
        for event, times in other.counts.items():
            self.count(event, times)
        for remark in other.remarks:
            self.remark(remark)
        self.options_used |= other.options_used
        self.stop_ids |= other.stop_ids
        self.inner_ids |= other.inner_ids

    def as_facts(self) -> dict[str, Any]:
        return {
            "counts": dict(self.counts),
            "first": self.first,
            "remarks": self.remarks,
            "shapes": list(self.shapes),
            "options_used": sorted(self.options_used),
            "stop_ids": sorted(self.stop_ids),
            "inner_ids": sorted(self.inner_ids),
            "image_tokens": self.image_tokens,
            "faults": self.faults,
        }


def joined_facts(parts: Sequence[dict[str, Any]], file_counts: Sequence[int]) -> dict[str, Any]:
    """Merge the facts of a source's shards, and number the files through all the shards."""
    total = Findings()
    for facts, before in zip(parts, accumulate(file_counts, initial=0), strict=False):
        for event, times in facts["counts"].items():
            file, line = facts["first"][event]
            total.count(event, times, (before + file, line))
        for remark, numbers in facts["remarks"].items():
            total.remarks.setdefault(remark, []).extend(before + number for number in numbers)
        total.faults += [(before + file, *rest) for file, *rest in facts["faults"]]
        total.shapes |= dict.fromkeys(facts["shapes"])
        for key in ("options_used", "stop_ids", "inner_ids"):
            getattr(total, key).update(facts[key])
        total.image_tokens = max(total.image_tokens, facts["image_tokens"])
    return total.as_facts()
