"""Generates with a run's model, stored or in training, on all of its ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from isotrain.model.generation import Answer, Decoding, answer_from
from isotrain.model.moe_aux_loss import asks_for_aux_loss, set_aux_loss
from isotrain.model.prompts import Prompt, encode_prompt
from isotrain.model.sampling import Line, Sample, SampleRequest
from isotrain.runtime.batch_sampling import batch_samples, can_sample_in_batches
from isotrain.runtime.run import Run
from isotrain.runtime.runs.folder import NO_RUN
from isotrain.runtime.runs.stored_description import (
    eos_ids,
    generation_config,
    stored_generation_config,
)
from isotrain.runtime.stock_generation import stock_samples
from isotrain.support.randomness import seed_of

# Every rank calls it with the same requests, and it returns a sample for each.
Sampler = Callable[[Sequence[SampleRequest], Run], Sequence[Sample]]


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
    sampler: Sampler | None = None,
) -> list[Answer]:
    """Every rank must call this, and gets all the answers. To sample, each prompt needs a seed."""
    model = _language_model(run)
    resident = run.engine.weights_resident() if run.engine else contextlib.nullcontext()
    with _generation_mode(run, model), resident, contextlib.ExitStack() as stack:
        for context in () if sampler else run.hook.wrap_sampling(run=run):
            stack.enter_context(context)
        stops = eos_ids(model.generation_config.eos_token_id)
        seeded = zip(prompts, seeds or [0] * len(prompts), strict=True)
        lines = [Line(decoding.request(prompt, stops, seed)) for prompt, seed in seeded]
        # For a single prompt, the batch sampler's trial would cost more than the sampler saves.
        is_plain = len(lines) > 1 and decoding.beams == 1 and not any(p.images for p in prompts)
        if sampler:
            found = dict(enumerate(sampler([line.request for line in lines], run)))
        elif is_plain and can_sample_in_batches(run, model, lines):
            found = batch_samples(run, model, lines, decoding.batch, between_batches)
        else:
            found = stock_samples(run, model, prompts, lines, decoding, between_batches)
    for found_by_rank in run.grid.gather_objects(found):
        found |= found_by_rank
    return [
        answer_from(prompt, found[number], stops, decoding, run.tokenizer)
        for number, prompt in enumerate(prompts)
    ]


def _language_model(run: Run) -> Any:
    """A plugin may have wrapped the model in a module of its own."""
    return next(module for module in run.model.modules() if hasattr(module, "generation_config"))


@contextlib.contextmanager
def _generation_mode(run: Run, model: Any) -> Iterator[None]:
    """Set the model up for generation, and afterwards restore it and the random state.

    The special token ids are all that is used of the run's generation config.
    """
    if run.purpose == "train" and run.data:  # Only host 0 is sure to see the run's folder.
        settings = generation_config(run.description, run.data.stop_ids)
    elif run.dir == NO_RUN:
        settings = generation_config(run.description, ())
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
        model.generation_config = GenerationConfig(**tokens)
        try:
            yield
        finally:
            model.generation_config = original_config
            for module, training in modes.items():
                module.training = training
