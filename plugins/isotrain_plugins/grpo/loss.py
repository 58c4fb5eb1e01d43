"""Advantages, and the clipped policy-gradient losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain import TokenScores

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo

_STD_FLOOR = 1e-4  # as in TRL


def compute_advantages(task: Grpo, rewards: NDArray[Any]) -> NDArray[Any]:
    """`rewards` is (prompts, completions). NaN means that no reward applies, and gives 0."""
    scored = np.ma.masked_invalid(rewards)
    advantages = scored - scored.mean(1, keepdims=True)
    # The mean of equal rewards may round, which must not become an advantage.
    advantages[scored.max(1) == scored.min(1)] = 0
    if task.baseline == "leave_one_out":
        count = scored.count(1, keepdims=True)
        advantages = advantages * count / np.maximum(count - 1, 1)
    scale = task.scale_rewards or ("none" if task.baseline == "leave_one_out" else "group")
    if scale != "none":
        axis = 1 if scale == "group" else None
        advantages = advantages / (scored.std(axis, ddof=1, keepdims=True) + _STD_FLOOR)
    return np.asarray(advantages.filled(0.0))


def summed_loss(task: Grpo, scores: TokenScores) -> dict[str, Tensor]:
    log_probs, mask = scores.log_probs, scores.mask
    old, reference = scores.token_values.unbind(2)
    advantages, sampler_ratios = scores.values[:, :, None].unbind(1)
    lengths = mask.sum(1, keepdim=True).clamp_min(1)
    if task.num_iterations == 1:  # The weights are still those that sampled.
        old = log_probs.detach()
    log_ratios = log_probs - old
    if task.importance_sampling_level == "sequence":
        ratios = ((log_ratios * mask).sum(1, keepdim=True) / lengths).exp()
    else:
        ratios = log_ratios.exp()

    high = task.epsilon if task.epsilon_high is None else task.epsilon_high
    if task.loss_type == "cispo":
        losses = -ratios.detach().clamp(max=high) * advantages * log_probs
        clipped = ratios > high
    else:
        bounded = ratios.clamp(1 - task.epsilon, 1 + high)
        losses = -torch.minimum(ratios * advantages, bounded * advantages)
        clipped = bounded * advantages < ratios * advantages
    losses = losses * sampler_ratios
    sums = {"tokens": mask.sum(), "clipped": (clipped * mask).sum()}
    if task.beta:
        # The ratio makes this estimate's gradient that of the KL itself (DeepSeek-V3.2).
        gaps = reference - log_probs
        kl = (gaps.exp() - gaps - 1) * log_ratios.exp()
        losses, sums["kl"] = losses + task.beta * kl, (kl * mask).sum()
    if task.loss_type == "grpo":
        losses = losses / lengths
    return sums | {"loss": (losses * mask).sum()}


def denominator(task: Grpo, completions: int, tokens: int) -> int:
    """Both counts include the completions that are left out for having no advantage."""
    if task.loss_type == "grpo":
        return completions
    return completions * task.max_completion_length if task.loss_type == "dr_grpo" else tokens
