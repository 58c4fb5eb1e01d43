"""Generates from the model that is being trained, and leaves it as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from isotrain import Run, seeded_uniform


def continuations(
    run: Run, prompts: list[list[int]], max_tokens: int, temperature: float
) -> list[str]:
    """Every rank must call this: under ZeRO-3 or a tensor split, each pass needs them all."""
    with _undisturbed(run):
        return [
            _continuation(run, ids, max_tokens, _Picker(run, temperature, number))
            for number, ids in enumerate(prompts)
        ]


class _Picker:
    """Leaves `generate` one token to take. It is rank 0's, so all ranks end at the same place."""

    def __init__(self, run: Run, temperature: float, prompt: int) -> None:
        self._run, self._temperature, self._prompt = run, temperature, prompt

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        run, logits = self._run, scores[0, : len(self._run.tokenizer)].float().cpu()
        if self._temperature:
            # Gumbel noise from a key samples the softmax, and draws from no generator.
            key = f"samples/{run.step}/{self._prompt}/{ids.shape[1]}"
            noise = seeded_uniform(logits.shape, run.config.train.seed, key)
            logits = logits - self._temperature * (-noise.clamp(min=1e-12).log()).log()
        (token,) = run.grid.add_up(int(logits.argmax()) if run.rank == 0 else 0)
        forced = torch.full_like(scores, -torch.inf)
        forced[0, int(token)] = 0
        return forced


def _continuation(run: Run, prompt: list[int], max_tokens: int, picker: _Picker) -> str:
    model = _language_model(run)
    seq2seq, own = model.config.is_encoder_decoder, model.generation_config
    context = [] if seq2seq else prompt
    if limit := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        max_tokens = min(max_tokens, limit - max(1, len(context)))
    ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    stops = sorted({*ends, *(run.data.stop_ids if run.data else ())} - {None})
    settings = GenerationConfig(
        max_new_tokens=max_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=stops or None,
        pad_token_id=0,  # a single row is never padded
        decoder_start_token_id=own.decoder_start_token_id,
    )
    ids = torch.tensor([prompt], device=run.device)
    model.generation_config = settings  # generate() fills whatever is unset from the model's own
    try:
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[picker],
            synced_gpus=False,
        )[0].tolist()
    finally:
        model.generation_config = own
    new = [token for token in output[1 if seq2seq else len(prompt) :] if token not in stops]
    # Decoded alone, the new tokens could lose the space that they start with.
    before, whole = (run.tokenizer.decode(tokens) for tokens in (context, context + new))
    return whole[len(before) :] if whole.startswith(before) else run.tokenizer.decode(new)


def _language_model(run: Run) -> Any:
    """A plugin may have wrapped the model in a module of its own."""
    return next(module for module in run.model.modules() if hasattr(module, "generation_config"))


@contextlib.contextmanager
def _undisturbed(run: Run) -> Iterator[None]:
    modes = {module: module.training for module in run.model.modules()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([run.device] * (run.device.type == "cuda")))
        stack.enter_context(torch.no_grad())
        if run.config.train.compile:  # each new length would compile again
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        run.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
