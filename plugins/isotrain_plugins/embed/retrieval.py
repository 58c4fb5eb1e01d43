"""Scores over a whole held-out set, each as a sum and its count."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain import Row
from isotrain_plugins.embed import RANKING_METRICS
from isotrain_plugins.embed.losses import SCORES_AT_ONCE, scored_cosines
from isotrain_plugins.embed.pairs import Pairs

_DEPTH = 10


def set_sums(outputs: Tensor, rows: Sequence[Row]) -> dict[str, Tensor]:
    pairs, vectors = Pairs.of(rows), F.normalize(outputs, dim=1)
    sums = _ranking_sums(vectors, pairs) if pairs.ranked else {}
    if len(pairs.scored) > 1:
        ranks = [_ranks(values.cpu()) for values in scored_cosines(vectors, pairs)]
        spearman = torch.stack(ranks).corrcoef()[0, 1].nan_to_num().item()
        sums["spearman"] = torch.tensor([spearman, 1], dtype=torch.float64) * len(pairs.scored)
    return sums


def _ranking_sums(vectors: Tensor, pairs: Pairs) -> dict[str, Tensor]:
    """Each distinct query searches all the set's distinct documents."""
    corpus = sorted({pairs.text_of[example] for example in pairs.documents})
    queries, documents = list(pairs.relevant), vectors[corpus]
    blocks = vectors[queries].split(max(1, SCORES_AT_ONCE // len(corpus)))
    best = torch.cat([(b @ documents.T).topk(min(_DEPTH, len(corpus))).indices for b in blocks])
    hits = torch.tensor(
        [
            [corpus[column] in pairs.relevant[query] for column in columns]
            for query, columns in zip(queries, best.tolist(), strict=True)
        ],
        dtype=torch.float64,
    )
    wanted = torch.tensor([len(pairs.relevant[query]) for query in queries])
    ranks = torch.arange(1, hits.shape[1] + 1, dtype=torch.float64)
    gains = 1 / (ranks + 1).log2()
    ideal = gains.cumsum(0)[wanted.clamp(max=len(gains)) - 1]
    by_query = (
        hits[:, 0] / wanted,
        hits.sum(1) / wanted,
        (hits / ranks).amax(1),
        hits @ gains / ideal,
    )
    return {
        name: values.new_tensor([values.sum(), len(queries)])
        for name, values in zip(RANKING_METRICS, by_query, strict=True)
    }


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[inverse]
