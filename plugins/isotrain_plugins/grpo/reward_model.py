"""A reward from a model with one output, such as `task=reward` trains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from isotrain import Run, UserError


def reward_model(folder: Path, run: Run) -> Callable[..., list[float]]:
    loaded = run.state(f"reward model {folder}")
    if not loaded:
        loaded.update(model=_load(folder, run), tokenizer=AutoTokenizer.from_pretrained(folder))
    model, tokenizer = loaded["model"], loaded["tokenizer"]

    @torch.no_grad()
    def score(prompt: Any, completion: Any) -> float:
        """Each text runs alone, so that its score does not depend on the others."""
        if isinstance(prompt, list):
            ids = tokenizer.apply_chat_template(prompt + completion, return_dict=False)
        else:
            ids = tokenizer(prompt + completion).input_ids
            if tokenizer.eos_token_id not in (None, ids[-1]):
                ids.append(tokenizer.eos_token_id)
        return float(model(input_ids=torch.tensor([ids], device=run.device)).logits[0, 0])

    return lambda prompts, completions: list(map(score, prompts, completions))


def _load(folder: Path, run: Run) -> Any:
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=run.dtype, output_loading_info=True
    )
    if model.config.num_labels != 1 or report["missing_keys"]:
        raise UserError(
            f"task.reward_funcs: {folder} is not a reward model, which gives a text one number. "
            "Train one with task=reward."
        )
    return model.to(run.device).eval()
