"""Generates with a run's model, stored or in training, on all of its ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from isotrain.model.generation import Answer, Decoding, SeededSampler, answer_from, prompt_batches
from isotrain.model.moe_aux_loss import asks_for_aux_loss, set_aux_loss
from isotrain.model.prompts import Prompt, encode_prompt
from isotrain.model.rotary import switch_length
from isotrain.runtime.run import Run
from isotrain.runtime.runs.stored_description import (
    eos_ids,
    generation_config,
    stored_generation_config,
)
from isotrain.support.comparison import relative_error
from isotrain.support.randomness import seed_of

_TRIAL_TOKENS = 5
_TRIAL = {"max_new_tokens": 3, "eos_token_id": None, "use_cache": True}
_TRIAL |= {"output_logits": True, "return_dict_in_generate": True}


def generate_texts(
    run: Run, prompts: Sequence[str], max_tokens: int, temperature: float = 0.0
) -> list[str]:
    """What `isotrain generate` would write now. Every rank must call this.

    Sampling follows from the seed and the step. It does not work under a pipeline or
    `parallel.sequence`.
    """
    encoded = [encode_prompt(text, None, False, run.description, run.config) for text in prompts]
    seeds = [seed_of("samples", run.config.train.seed, run.step, n) for n in range(len(prompts))]
    answers = generate(run, encoded, Decoding(max_tokens, temperature), seeds)
    return [answer.text for answer in answers]


def generate(
    run: Run,
    prompts: Sequence[Prompt],
    decoding: Decoding,
    seeds: Sequence[int] = (),
    between_batches: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """Every rank must call this, and gets all the answers. To sample, each prompt needs a seed.

    The batches do not depend on the layout, which only decides which rank generates each batch.
    """
    model, grid = _language_model(run), run.grid
    found: dict[int, list[int]] = {}
    sharded = run.world_size > 1 and (run.config.parallel.zero == 3 or grid.split_ranks > 1)
    # Under ZeRO-3, a rank without an image would skip the vision tower and leave the others
    # waiting for its collectives. So with images, all ranks generate the same batch.
    at_once = 1 if sharded and any(prompt.images for prompt in prompts) else grid.data_ranks
    resident = run.engine.weights_resident() if run.engine else contextlib.nullcontext()
    with _generation_mode(run, model) as tokens, resident:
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
                samplers = []
                if seeds:
                    samplers.append(SeededSampler(decoding, [seeds[n] for n in batch], run.device))
                chosen = [prompts[n] for n in batch]
                output = _output(run, model, chosen, logits_processor=samplers, synced_gpus=sharded)
                # Without a context, the output opens with a start token.
                given = max(len(prompt.context) for prompt in chosen) or 1
                found |= dict(zip(batch, output[:, given:].tolist(), strict=True))
                between_batches()
    for found_by_rank in grid.gather_objects(found):
        found |= found_by_rank
    stops = eos_ids(tokens["eos_token_id"])
    return [
        answer_from(prompt, found[number], stops, decoding, run.tokenizer)
        for number, prompt in enumerate(prompts)
    ]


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
    rounding = 1e-4 if run.dtype == torch.float32 else 3e-2
    agree = relative_error(beside - alone.mean(), alone - alone.mean()) <= rounding
    return not run.grid.any(not agree)[0]


def _output(run: Run, model: Any, prompts: list[Prompt], **options: Any) -> Any:
    side = "left" if prompts[0].context else "right"
    lines = [torch.tensor(prompt.ids, device=run.device) for prompt in prompts]
    ids = pad_sequence(lines, batch_first=True, padding_side=side)
    mask = pad_sequence(list(map(torch.ones_like, lines)), batch_first=True, padding_side=side)
    images = run.collator.image_inputs([prompt.images for prompt in prompts], ids)
    inputs = {key: value.to(run.device) for key, value in images.items()}
    return model.generate(input_ids=ids, attention_mask=mask, **inputs, **options)


def _language_model(run: Run) -> Any:
    """A plugin may have wrapped the model in a module of its own."""
    return next(module for module in run.model.modules() if hasattr(module, "generation_config"))


@contextlib.contextmanager
def _generation_mode(run: Run, model: Any) -> Iterator[dict[str, Any]]:
    """Set the model up for generation, and afterwards restore it and the random state.

    Yields the special token ids, which are all that is used of the run's generation config.
    """
    if run.purpose == "train" and run.data:  # Only host 0 is sure to see the run's folder.
        settings = generation_config(run.description, run.data.stop_ids)
    else:
        settings = stored_generation_config(run.dir)
    tokens = {key: value for key, value in vars(settings).items() if key.endswith("_token_id")}
    tokens["pad_token_id"] = 0  # It fills a line that has ended, and is cut off.
    modes = {module: module.training for module in run.model.modules()}
    original_config = model.generation_config
    gpus = [run.device] if run.device.type == "cuda" else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.no_grad())
        if run.config.train.compile:  # Each new length would compile again.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if asks_for_aux_loss(model.config):  # The MoE balance loss fails with a KV cache.
            set_aux_loss(model.config, False)
            stack.callback(set_aux_loss, model.config, True)
        run.model.eval()
        try:
            yield tokens
        finally:
            model.generation_config = original_config
            for module, training in modes.items():
                module.training = training
