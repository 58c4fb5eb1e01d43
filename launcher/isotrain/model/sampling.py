"""What a sampler is asked and answers, and how a token is drawn from the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class SampleRequest:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: list[int]
    seed: int
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 sets no limit


@dataclass
class Sample:
    """The log-probabilities and entropies are at the temperature, before `top_p` and `top_k`.

    That is the distribution which a loss computes. With a temperature of 0, both are empty.
    """

    token_ids: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


class Line:
    """A request and its sample so far. Its noise follows from its seed and the position alone."""

    def __init__(self, request: SampleRequest) -> None:
        self.request, self.sample = request, Sample()
        self.generator = np.random.default_rng(request.seed)

    @property
    def has_ended(self) -> bool:
        ids, request = self.sample.token_ids, self.request
        return len(ids) >= request.max_tokens or (bool(ids) and ids[-1] in request.stop_ids)


def extend(lines: Sequence[Line], logits: Tensor) -> Tensor:
    """Draw each line's next token, unless it has ended. The lines share their sampling settings."""
    request = lines[0].request
    if request.temperature:
        scores = logits.float() / request.temperature
        log_probs = scores.log_softmax(-1)
        probabilities = log_probs.exp()
        # A token whose logit is -inf would otherwise add 0 times infinity.
        entropies = -torch.linalg.vecdot(probabilities, log_probs.clamp_min_(-1e4))
        tokens = _draw(_filtered(probabilities, scores, request), lines)
        figures = torch.stack([log_probs.gather(1, tokens[:, None])[:, 0], entropies], 1).tolist()
    else:
        tokens, figures = logits.argmax(-1), []
    for number, (line, token) in enumerate(zip(lines, tokens.tolist(), strict=True)):
        if line.has_ended:
            continue
        line.sample.token_ids.append(token)
        if figures:
            log_prob, entropy = figures[number]
            line.sample.log_probs.append(log_prob)
            line.sample.entropies.append(entropy)
    return tokens


def _filtered(probabilities: Tensor, scores: Tensor, request: SampleRequest) -> Tensor:
    if not request.top_k and request.top_p == 1:
        return probabilities
    if request.top_k:
        scores = TopKLogitsWarper(request.top_k)(None, scores)
    if request.top_p < 1:
        scores = TopPLogitsWarper(request.top_p)(None, scores)
    return scores.softmax(-1)


def _draw(probabilities: Tensor, lines: Sequence[Line]) -> Tensor:
    """The Gumbel-max trick, first among blocks of tokens and then within the block that wins.

    That needs few random numbers, so they come from the host, and are the same on every device.
    A search in the cumulative sum would need only one, but rounding would often change its token.
    """
    size = math.isqrt(probabilities.shape[1] - 1) + 1
    blocks = F.pad(probabilities, (0, -probabilities.shape[1] % size)).unflatten(1, (-1, size))
    drawn = np.stack([line.generator.standard_exponential((2, size)) for line in lines])
    noise = torch.from_numpy(drawn).float().clamp_min_(1e-30).to(probabilities.device)
    block = (blocks.sum(2) / noise[:, 0, : blocks.shape[1]]).argmax(1)
    within = blocks[torch.arange(len(lines), device=block.device), block]
    return block * size + (within / noise[:, 1]).argmax(1)
