"""InfoNCE for pairs, and CoSENT for pairs with a score."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from isotrain import Row
from isotrain_plugins.embed.pairs import Pairs

SCORES_AT_ONCE = 1 << 22  # A large batch's cosines are taken in blocks of this many.


def batch_sums(
    outputs: Tensor, rows: Sequence[Row], scale: float, dimensions: Sequence[int]
) -> dict[str, Tensor]:
    pairs, losses, sums = Pairs.of(rows), outputs.new_zeros(len(rows)), {}
    for width in sorted({*dimensions, outputs.shape[1]}):
        vectors = F.normalize(outputs[:, :width], dim=1)
        if pairs.ranked:
            of_pairs, are_first = _info_nce(vectors, pairs, scale)
            owners = [row for row, _, _ in pairs.ranked]
            counts = Counter(owners)
            shares = of_pairs / outputs.new_tensor([counts[row] for row in owners])
            losses = losses.index_add(0, torch.tensor(owners).to(losses.device), shares)
            sums["accuracy"] = torch.tensor([are_first.sum().item(), len(owners)])
        if pairs.scored:
            is_scored = torch.zeros_like(losses)
            is_scored[[row for row, _, _ in pairs.scored]] = 1
            losses = losses + is_scored * _cosent(vectors, pairs, scale)
    return sums | {"loss": losses}


def _info_nce(vectors: Tensor, pairs: Pairs, scale: float) -> tuple[Tensor, Tensor]:
    """Each pair's loss among all the documents, and whether its positive ranks first."""
    column_of = {example: column for column, example in enumerate(pairs.documents)}
    columns_with = defaultdict(list)
    for example, column in column_of.items():
        columns_with[pairs.text_of[example]].append(column)
    documents, results = vectors[pairs.documents], []
    size = max(1, SCORES_AT_ONCE // len(documents))
    for start in range(0, len(pairs.ranked), size):
        block = pairs.ranked[start : start + size]
        targets = [column_of[positive] for _, _, positive in block]
        # No copy of the query, or of any of its positives, counts as a negative.
        hidden = [
            (line, column)
            for line, (_, query, _) in enumerate(block)
            for text in (pairs.text_of[query], *pairs.relevant[pairs.text_of[query]])
            for column in columns_with[text]
            if column != targets[line]
        ]
        indices = (torch.tensor(x, dtype=torch.long).to(vectors.device) for x in (targets, hidden))
        queries = vectors[[query for _, query, _ in block]] * scale
        results.append(checkpoint(_block, queries, documents, *indices, use_reentrant=False))
    losses, are_first = zip(*results, strict=True)
    return torch.cat(losses), torch.cat(are_first)


def _block(
    queries: Tensor, documents: Tensor, targets: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor]:
    scores = queries @ documents.T
    is_hidden = torch.zeros_like(scores, dtype=torch.bool)
    is_hidden[hidden.view(-1, 2).unbind(1)] = True
    scores = scores.masked_fill(is_hidden, -torch.inf)
    losses = -scores.log_softmax(1).gather(1, targets[:, None])[:, 0]
    return losses, scores.argmax(1) == targets


def scored_cosines(vectors: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
    firsts = torch.tensor([first for _, first, _ in pairs.scored]).to(vectors.device)
    scores = torch.tensor([score for _, _, score in pairs.scored], dtype=torch.float64)
    return (vectors[firsts] * vectors[firsts + 1]).sum(1), scores.to(vectors.device)


def _cosent(vectors: Tensor, pairs: Pairs, scale: float) -> Tensor:
    """Penalises each two pairs whose cosines are not in the order of their scores."""
    cosines, scores = scored_cosines(vectors, pairs)
    gaps = scale * (cosines[:, None] - cosines)
    gaps = gaps.masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(gaps.flatten(), (1, 0)).logsumexp(0)
