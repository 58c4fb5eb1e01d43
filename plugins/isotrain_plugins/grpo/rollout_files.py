"""Writes a step's completions to the run folder, within the budget of disk."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from isotrain import Policy
from isotrain_plugins.grpo.episode import Episode
from isotrain_plugins.grpo.rewards import Judgement

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo


def write(
    task: Grpo,
    policy: Policy,
    episodes: Sequence[Episode],
    judgement: Judgement,
    advantages: Sequence[float],
) -> None:
    if not task.rollouts_mb:
        return
    extra = {name: of for name, of in judgement.columns.items() if len(of) == len(episodes)}
    folder = policy.run.dir / "rollouts"
    folder.mkdir(exist_ok=True)
    partial = folder / "partial"
    with partial.open("w", encoding="utf-8") as file:
        for number, episode in enumerate(episodes):
            total = judgement.totals[number]
            line = {
                **{name: values[number] for name, values in extra.items()},
                "origin": episode.origin,
                "prompt": episode.record["prompt"],
                "completion": episode.completion,
                "reward": None if math.isnan(total) else total,
                "rewards": {name: values[number] for name, values in judgement.by_name.items()},
                "advantage": advantages[number],
                "prompt_ids": episode.prompt_ids,
                "completion_ids": episode.completion_ids,
                "logprobs": episode.log_probs,
            }
            if task.has_tools:
                line["sampled"] = list(map(int, episode.is_sampled))
            file.write(json.dumps(line, default=str) + "\n")
    partial.replace(folder / f"step-{policy.step}.jsonl")
    _prune(folder, policy.step, task.rollouts_mb * 1e6)


def _prune(folder: Path, step: int, budget: float) -> None:
    """Keeps the newest steps. Files of later steps are left from before a resume."""
    files = {int(file.stem.removeprefix("step-")): file for file in folder.glob("step-*.jsonl")}
    for number in sorted(files, reverse=True):
        if number <= step:
            budget -= files[number].stat().st_size
        if number > step or budget < 0:
            files[number].unlink()
