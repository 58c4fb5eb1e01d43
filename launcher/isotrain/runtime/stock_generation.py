"""Samples through transformers' `generate`, where the batch sampler cannot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from isotrain.model.generation import Decoding, prompt_batches
from isotrain.model.prompts import Prompt
from isotrain.model.rotary import switch_length
from isotrain.model.sampling import Line, Sample, extend
from isotrain.runtime.run import Run
from isotrain.support.comparison import relative_error

_TRIAL_TOKENS = 5
_TRIAL = {"max_new_tokens": 3, "eos_token_id": None, "use_cache": True}
_TRIAL |= {"output_logits": True, "return_dict_in_generate": True}


def stock_samples(
    run: Run,
    model: Any,
    prompts: Sequence[Prompt],
    lines: Sequence[Line],
    decoding: Decoding,
    between_batches: Callable[[], None],
) -> dict[int, Sample]:
    """This rank's samples, by number. The layout only decides which rank writes each batch."""
    grid, sharded = run.grid, passes_need_all_ranks(run)
    found: dict[int, Sample] = {}
    tokens = {k: v for k, v in vars(model.generation_config).items() if k.endswith("_token_id")}
    # Under ZeRO-3, a rank without an image would skip the vision tower and leave the others
    # waiting for its collectives. So with images, all ranks generate the same batch.
    at_once = 1 if sharded and any(prompt.images for prompt in prompts) else grid.data_ranks
    texts = [prompt for prompt in prompts if not prompt.images]
    model.generation_config = GenerationConfig(**tokens | _TRIAL)
    if len(texts) < 2 or decoding.batch == 1 or not _can_batch(run, model, texts[0]):
        decoding = replace(decoding, batch=1)
    for most, batches in prompt_batches(prompts, decoding, run.device):
        model.generation_config = GenerationConfig(
            **tokens, max_new_tokens=most, num_beams=decoding.beams, use_cache=True
        )
        for start in range(0, len(batches), at_once):
            # A rank with no batch left repeats the last, since a forward pass needs every rank.
            batch = batches[min(start + grid.data_rank % at_once, len(batches) - 1)]
            chosen, written = [prompts[n] for n in batch], [Line(lines[n].request) for n in batch]
            samplers = [partial(_only_the_drawn, written)] if decoding.temperature else []
            output = _output(run, model, chosen, logits_processor=samplers, synced_gpus=sharded)
            if not samplers:
                # Without a context, the output opens with a start token.
                given = max(len(prompt.context) for prompt in chosen) or 1
                for line, ids in zip(written, output[:, given:].tolist(), strict=True):
                    ends = (
                        at + 1 for at, token in enumerate(ids) if token in line.request.stop_ids
                    )
                    line.sample.token_ids = ids[: next(ends, None)]
            found |= {number: line.sample for number, line in zip(batch, written, strict=True)}
            between_batches()
    return found


def passes_need_all_ranks(run: Run) -> bool:
    return run.world_size > 1 and (run.config.parallel.zero == 3 or run.grid.split_ranks > 1)


def rounding_of(run: Run) -> float:
    """The relative error in the logits that a trial puts down to rounding."""
    return 1e-4 if run.dtype == torch.float32 else 3e-2


def _only_the_drawn(lines: Sequence[Line], ids: Tensor, scores: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf).scatter(1, extend(lines, scores)[:, None], 0.0)


def _can_batch(run: Run, model: Any, prompt: Prompt) -> bool:
    """Whether a prompt gets the same logits alone as when it is padded beside a longer prompt.

    In some models padding enters a recurrent state, or shifts the positions.
    """
    if switch_length(model.config):  # A short trial would not reach its rotary scaling.
        return False
    short = replace(prompt, ids=prompt.ids[:_TRIAL_TOKENS])
    longer = replace(prompt, ids=prompt.ids[-1:] * 2 * _TRIAL_TOKENS)
    trials = [short], [short, longer]
    outputs = [_output(run, model, batch, synced_gpus=False) for batch in trials]
    alone, beside = (torch.stack(output.logits)[:, 0].float() for output in outputs)
    agree = relative_error(beside - alone.mean(), alone - alone.mean()) <= rounding_of(run)
    return not run.grid.any(not agree)[0]


def _output(run: Run, model: Any, prompts: list[Prompt], **options: Any) -> Any:
    side = "left" if prompts[0].context else "right"
    lines = [torch.tensor(prompt.ids, device=run.device) for prompt in prompts]
    ids = pad_sequence(lines, batch_first=True, padding_side=side)
    mask = pad_sequence(list(map(torch.ones_like, lines)), batch_first=True, padding_side=side)
    images = run.collator.image_inputs([prompt.images for prompt in prompts], ids)
    inputs = {key: value.to(run.device) for key, value in images.items()}
    return model.generate(input_ids=ids, attention_mask=mask, **inputs, **options)
