"""Continuous batching on an unmodified decoder: a line that ends makes room for a waiting one."""

import inspect
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from isotrain.data.batches.collate import to_device
from isotrain.model.attention.dispatch import attention_replaced
from isotrain.model.attention.kv_cache import KVCache
from isotrain.model.rotary import switch_length
from isotrain.model.sampling import Line, SampleRequest, extend
from isotrain.support.comparison import relative_error

Group = list[Line]  # the lines that continue one prompt

_PROMPT_TOKENS = 2048  # A pass takes no further prompt beyond this, which bounds its activations.
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class BatchSampler:
    def __init__(
        self, model: Any, device: torch.device, groups: Sequence[Group], most_lines: int
    ) -> None:
        self._model, self._device, self._most_lines = model, device, most_lines
        self._waiting = deque(
            group[start : start + most_lines]
            for group in groups
            for start in range(0, len(group), most_lines)
        )
        self._numbers = {line: number for number, line in enumerate(chain(*groups))}
        self._slots: list[list[Line]] = []
        self.cache = KVCache(device)

    @property
    def is_busy(self) -> bool:
        return bool(self._slots or self._waiting)

    def step(self) -> tuple[list[Line], Tensor]:
        """One forward pass. Returns the lines that got a token, and their logits."""
        lines = list(chain(*self._slots))
        ids = [line.sample.token_ids[-1] for line in lines]
        positions = [
            len(line.request.prompt_ids) + len(line.sample.token_ids) - 1 for line in lines
        ]
        running = [[self._numbers[line] for line in slot] for slot in self._slots]
        last_places, logit_rows, prompts = list(range(len(lines))), list(range(len(lines))), []
        for group in self._admitted(len(lines)):
            prompt, slots = group[0].request.prompt_ids, _slots_for(group)
            ids += prompt
            positions += range(len(prompt))
            logit_rows += [len(last_places)] * len(group)
            last_places.append(len(ids) - 1)
            lines += group
            prompts.append((len(prompt), len(slots)))
            self._slots += slots
        self.cache.begin_pass(running, prompts)
        logits = self._forward(ids, positions, last_places)
        if len(logit_rows) > len(last_places):
            logits = logits[self._tensor(logit_rows)]
        extend(lines, logits)
        self._drop_ended()
        return lines, logits

    def _admitted(self, running: int) -> list[Group]:
        """The waiting groups that there is room for."""
        admitted: list[Group] = []
        tokens = 0
        while self._waiting and tokens < _PROMPT_TOKENS:
            running += len(self._waiting[0])
            if running > self._most_lines:
                break
            admitted.append(self._waiting.popleft())
            tokens += len(admitted[-1][0].request.prompt_ids)
        return admitted

    def _forward(self, ids: list[int], positions: list[int], last_places: list[int]) -> Tensor:
        with attention_replaced(self.cache.attend):
            output = self._model(
                input_ids=self._tensor(ids)[None],
                position_ids=self._tensor(positions)[None],
                # transformers builds no mask of its own when it is given one with four dimensions.
                attention_mask=torch.zeros(1, 1, 1, 1, device=self._device),
                logits_to_keep=self._tensor(last_places),
                use_cache=False,
            )
        return output.logits[0].to(self._device)

    def _drop_ended(self) -> None:
        for number in reversed(range(len(self._slots))):
            self._slots[number] = [line for line in self._slots[number] if not line.has_ended]
            if not self._slots[number]:
                self.cache.free(number)
                self._slots[number] = self._slots[-1]
                self._slots.pop()

    def _tensor(self, numbers: list[int]) -> Tensor:
        return to_device(torch.tensor(numbers), self._device)


def _slots_for(group: Group) -> list[list[Line]]:
    """Lines in one slot compute scores for each other's tokens, which only a long prompt repays."""
    request = group[0].request
    if 2 * len(request.prompt_ids) >= request.max_tokens:
        return [list(group)]
    return [[line] for line in group]


def suits(model: Any, longest: int) -> bool:
    """Whether the model's structure lets `BatchSampler` write lines of up to this many tokens."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"]) - {"full_attention"}
    if model.config.is_encoder_decoder or not kinds <= _WINDOW_KEYS.keys():
        return False
    limits = [switch_length(config), *(getattr(config, _WINDOW_KEYS[kind], None) for kind in kinds)]
    return (
        model.is_backend_compatible()
        and "logits_to_keep" in inspect.signature(type(model).forward).parameters
        and all(longest <= limit for limit in limits if limit)
    )


def trial(model: Any, device: torch.device, tolerance: float) -> int | None:
    """The cache's bytes for a token, if a line among others gets the logits that it gets alone."""
    prompts = [[5, 6, 7], [4, 3, 2, 1], [4, 3, 2, 1]]
    first, *pair = (Line(SampleRequest(ids, 2, [], n, 1.0)) for n, ids in enumerate(prompts))
    sampler = BatchSampler(model, device, [[first], pair], len(prompts))
    found = torch.stack([sampler.step()[1][-1] for _ in range(2)]).float()
    ids = torch.tensor([prompts[-1] + pair[-1].sample.token_ids[:1]], device=device)
    alone = model(input_ids=ids, use_cache=False).logits[0, -2:].float()
    alone = alone.to(found.device)
    agree = relative_error(found - alone.mean(), alone - alone.mean()) <= tolerance
    return sampler.cache.bytes_per_token if agree and sampler.cache.is_plain_attention else None
