"""Continues a few prompts at each evaluation, and logs the text with that step's metrics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import Mark, UserError, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, Run

API_VERSION = 1
MARK = Mark.NEITHER
ORDER = 700  # before the trackers, which log what it adds


@dataclass(frozen=True)
class Options:
    prompts: list[str] = option([], "The prompts. A chat model gets each as a user's turn.")
    max_tokens: int = option(64, "Most new tokens for each prompt.", minimum=1)
    temperature: float = option(0.0, "0 takes the likeliest token.", minimum=0)


@hookimpl
def check_config(config: Config) -> list[str]:
    found = []
    if not config.plugins.samples.prompts:
        found.append('plugins.samples has no prompt. Set plugins.samples.prompts=["Once upon"].')
    if not config.data.eval:
        found.append("plugins.samples writes at each evaluation, and there is none. Set data.eval.")
    if config.parallel.pipeline > 1 or config.parallel.sequence:
        split = "parallel.pipeline" if config.parallel.pipeline > 1 else "parallel.sequence"
        found.append(
            f"plugins.samples cannot decode token by token under {split}. Turn one of them off, "
            "or run `isotrain generate` on the run's folder."
        )
    return found


@hookimpl
def before_training(run: Run) -> None:
    """A prompt that cannot be used is refused now, and not at the first evaluation."""
    try:
        for text in run.config.plugins.samples.prompts:
            run.encode_prompt(text)
    except UserError as error:
        raise UserError(f"plugins.samples.prompts: {error}") from error


@hookimpl
def after_evaluation(metrics: dict[str, Any], run: Run) -> None:
    from isotrain import generate_texts

    options, state = run.config.plugins.samples, run.state("samples")
    texts = generate_texts(run, options.prompts, options.max_tokens, options.temperature)
    pairs = list(zip(options.prompts, texts, strict=True))
    metrics["samples"] = [{"prompt": prompt, "text": text} for prompt, text in pairs]
    state["latest"] = {"step": run.step, "samples": metrics["samples"]}
    if run.rank == 0:
        for prompt, text in pairs:  # repr, since a barely trained model writes control characters
            run.note(f"step {run.step} sample: {prompt!r} -> {text!r}")


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    return {"version": 1, "latest": report(run)}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    run.state("samples")["latest"] = state.get("latest", {})


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("samples").get("latest", {}))
