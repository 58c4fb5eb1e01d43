"""Which of a batch's examples are queries and documents, and which of those belong together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from isotrain import Row
from isotrain_plugins.embed.shapes import Role, marks_in


@dataclass
class Pairs:
    """Examples are numbered through all the rows. Those with the same tokens share a text."""

    text_of: list[int] = field(default_factory=list)  # for each example, the first that equals it
    documents: list[int] = field(default_factory=list)
    ranked: list[tuple[int, int, int]] = field(default_factory=list)  # row, query, positive
    scored: list[tuple[int, int, float]] = field(default_factory=list)  # row, first example, score
    relevant: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # by text

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Pairs":
        pairs, texts = cls(), dict[bytes, int]()
        for number, row in enumerate(rows):
            first = len(pairs.text_of)
            examples = zip(row.examples(), marks_in(row.values), strict=True)
            for place, (example, marks) in enumerate(examples, first):
                pairs.text_of.append(texts.setdefault(example.input_ids.tobytes(), place))
                if marks.role in (Role.POSITIVE, Role.NEGATIVE):
                    pairs.documents.append(place)
                if marks.role == Role.POSITIVE:
                    pairs.ranked.append((number, first, place))
                    pairs.relevant[pairs.text_of[first]].add(pairs.text_of[place])
                if marks.role == Role.SCORED and place == first:
                    pairs.scored.append((number, first, marks.score))
        return pairs
