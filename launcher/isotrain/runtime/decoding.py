"""Generates with a run's model, stored or in training, on all of its ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from isotrain.model.generation import Answer, Decoding, SeededSampler, answer_from, prompt_batches
from isotrain.model.moe_aux_loss import asks_for_aux_loss, set_aux_loss
from isotrain.model.prompts import Prompt, encode_prompt
from isotrain.model.rotary import switch_length
from isotrain.runtime.run import Run
from isotrain.runtime.runs.stored_description import generation_config, stored_generation_config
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
    return [one.text for one in generate(run, encoded, Decoding(max_tokens, temperature), seeds)]


def generate(
    run: Run,
    prompts: Sequence[Prompt],
    decoding: Decoding,
    seeds: Sequence[int] = (),
    between_batches: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """Every rank must call this, and gets all the answers. To sample, each prompt needs a seed.

    The batches do not depend on the layout, which only deals them out.
    """
    model, grid = _language_model(run), run.grid
    found: dict[int, list[int]] = {}
    shared = run.world_size > 1 and (run.config.parallel.zero == 3 or grid.split_ranks > 1)
    # Under ZeRO-3, a rank that passes the tower by would leave the others waiting.
    takers = 1 if shared and any(prompt.images for prompt in prompts) else grid.data_ranks
    resident = run.engine.weights_resident() if run.engine else contextlib.nullcontext()
    with _undisturbed(run, model) as tokens, resident:
        texts = [prompt for prompt in prompts if not prompt.images]
        model.generation_config = GenerationConfig(**tokens | _TRIAL)
        if len(texts) < 2 or decoding.batch == 1 or not _can_batch(run, model, texts[0]):
            decoding = replace(decoding, batch=1)
        for most, batches in prompt_batches(prompts, decoding, run.device):
            model.generation_config = GenerationConfig(
                **tokens, max_new_tokens=most, num_beams=decoding.beams, use_cache=True
            )
            for start in range(0, len(batches), takers):
                # A rank that is left without one repeats another's, since passes need them all.
                own = batches[min(start + grid.data_rank % takers, len(batches) - 1)]
                samplers = (
                    [SeededSampler(decoding, [seeds[n] for n in own], run.device)] if seeds else []
                )
                chosen = [prompts[n] for n in own]
                output = _output(run, model, chosen, logits_processor=samplers, synced_gpus=shared)
                # Without a context, the output opens with a start token.
                given = max(len(prompt.context) for prompt in chosen) or 1
                found |= dict(zip(own, output[:, given:].tolist(), strict=True))
                between_batches()
    found = {number: new for some in grid.gather_objects(found) for number, new in some.items()}
    ends = tokens["eos_token_id"]
    stops = [ends] if isinstance(ends, int) else ends or []
    return [
        answer_from(one, found[n], stops, decoding, run.tokenizer) for n, one in enumerate(prompts)
    ]


def _can_batch(run: Run, model: Any, prompt: Prompt) -> bool:
    """In some models padding reaches a recurrent state, or positions that the model counts."""
    if switch_length(model.config):  # A short trial would not reach its rotary scaling.
        return False
    short = replace(prompt, ids=prompt.ids[:_TRIAL_TOKENS])
    longer = replace(prompt, ids=prompt.ids[-1:] * 2 * _TRIAL_TOKENS)
    outputs = [_output(run, model, some, synced_gpus=False) for some in ([short], [short, longer])]
    alone, beside = (torch.stack(output.logits)[:, 0].float() for output in outputs)
    rounding = 1e-4 if run.dtype == torch.float32 else 3e-2
    agree = relative_error(beside - alone.mean(), alone - alone.mean()) <= rounding
    return not run.grid.any(not agree)[0]


def _output(run: Run, model: Any, prompts: list[Prompt], **options: Any) -> Any:
    side = "left" if prompts[0].context else "right"
    lines = [torch.tensor(prompt.ids, device=run.device) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(some, batch_first=True, padding_side=side)
        for some in (lines, list(map(torch.ones_like, lines)))
    )
    images = run.collator.image_inputs([prompt.images for prompt in prompts], ids)
    inputs = {key: value.to(run.device) for key, value in images.items()}
    return model.generate(input_ids=ids, attention_mask=mask, **inputs, **options)


def _language_model(run: Run) -> Any:
    """A plugin may have wrapped the model in a module of its own."""
    return next(module for module in run.model.modules() if hasattr(module, "generation_config"))


@contextlib.contextmanager
def _undisturbed(run: Run, model: Any) -> Iterator[dict[str, Any]]:
    """Yields the run's special tokens, which are all that its generation config may decide."""
    if run.purpose == "train" and run.data:  # Only host 0 is sure to see the run's folder.
        settings = generation_config(run.description, run.data.stop_ids)
    else:
        settings = stored_generation_config(run.dir)
    tokens = {key: value for key, value in vars(settings).items() if key.endswith("_token_id")}
    tokens["pad_token_id"] = 0  # It fills a line that has ended, and is cut off.
    modes, own = {one: one.training for one in run.model.modules()}, model.generation_config
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([run.device] * (run.device.type == "cuda")))
        stack.enter_context(torch.no_grad())
        if run.config.train.compile:  # each new length would compile again
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if asks_for_aux_loss(model.config):  # That loss fails on a cache's mask.
            set_aux_loss(model.config, False)
            stack.callback(set_aux_loss, model.config, True)
        run.model.eval()
        try:
            yield tokens
        finally:
            model.generation_config = own
            for module, training in modes.items():
                module.training = training
