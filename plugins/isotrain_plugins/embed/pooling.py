"""From a text's hidden states to its vector."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pooled(states: Tensor, mask: Tensor, mode: str, skipped: Sequence[int] = ()) -> Tensor:
    """Padding may be on either side. `skipped` has each line's first real tokens to leave out."""
    places = mask.cumsum(1) * mask  # The real tokens count from 1.
    if any(skipped):
        places = places * (places > torch.tensor(skipped).to(mask.device)[:, None])
    kept, states = places > 0, states.float()
    if mode == "max":
        return states.masked_fill(~kept[..., None], -torch.inf).max(1).values
    if mode == "cls":
        weights = kept & (kept.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = places == places.amax(1, keepdim=True)
    else:
        weights = places if mode == "weightedmean" else kept
    total = weights.sum(1, keepdim=True).float()
    sums = (states * weights[..., None]).sum(1)
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
