"""Group relative policy optimisation (Shao et al., 2024). Loading it imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from isotrain import Mark, Task, option
from isotrain_plugins.grpo import user_code

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, Policy, Rollout, Row, Shape, TokenScores


@dataclass(frozen=True)
class Grpo(Task):
    """The options that TRL's GRPOTrainer also has keep their names, meanings and defaults."""

    reward_funcs: list[str] = option(
        [], "Each is a registered name, `FILE.py:FUNCTION`, or a reward model's folder."
    )
    reward_weights: list[float] = option([], "One for each reward. Default: 1 for each.")
    num_generations: int = option(8, "Completions of each prompt.", minimum=2)
    max_completion_length: int = option(512, "In tokens, with the tools' results.", minimum=1)
    temperature: float = option(1.0, "Divides the logits, in sampling and training.", minimum=1e-4)
    top_p: float = option(1.0, "Sample from this much of the probability.", above=0, maximum=1)
    top_k: int = option(0, "Sample from this many tokens. 0 sets no limit.", minimum=0)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = option("dapo", "See the manual.")
    baseline: Literal["group", "leave_one_out"] = option(
        "group", "A completion is compared with its group's mean reward, or with the others' mean."
    )
    scale_rewards: Literal["group", "batch", "none"] | None = option(
        None,
        "Whose standard deviation divides the advantages. Default: `group`, or with "
        "`leave_one_out`, `none`.",
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "`sequence` takes one ratio for a whole completion (GSPO)."
    )
    beta: float = option(0.0, "The weight of the KL from the model before training.", minimum=0)
    epsilon: float = option(0.2, "The ratio is clipped at 1 minus this.", minimum=0)
    epsilon_high: float | None = option(
        None, "And at 1 plus this, or for `cispo`, at this. Default: `epsilon`.", minimum=0
    )
    num_iterations: int = option(1, "Steps that train on each batch of completions.", minimum=1)
    mask_truncated_completions: bool = option(False, "Do not train on a completion that is cut.")
    tools: list[str] = option([], "Functions that the model may call, each as `FILE.py:NAME`.")
    environment: str | None = option(None, "A class with `reset` and tools, as `FILE.py:NAME`.")
    max_tool_calling_iterations: int | None = option(None, "The most rounds of calls.", minimum=0)
    pattern: str | None = option(None, "The regular expression that the reward `pattern` seeks.")
    length_margin: int | None = option(
        None,
        "The reward `length` falls from 0 to -1 over this many last tokens. Default: a quarter of "
        "`max_completion_length`.",
        minimum=1,
    )
    sampler: str | None = option(None, "Another sampler: a registered name or `FILE.py:NAME`.")
    sampler_ratio_limit: float = option(
        3.0, "Its completion is left out if the trainer finds it this many times likelier.", above=1
    )
    timeout: float = option(
        600.0, "Seconds that a reward or a tool may take.", above=0, mark=Mark.NEITHER
    )
    rollouts_mb: float = option(
        1000.0,
        "The disk for `rollouts/`, beyond which the oldest go.",
        minimum=0,
        mark=Mark.NEITHER,
    )

    keeps_dropout = False
    goals: ClassVar = {"reward": "max"}

    def check(self, config: Config) -> list[str]:
        mistakes = []
        if not (self.reward_funcs or self.environment):
            mistakes.append("task=grpo needs a reward. Set task.reward_funcs=[FILE.py:FUNCTION].")
        if self.reward_weights and len(self.reward_weights) != len(self.reward_funcs):
            mistakes.append(
                f"task.reward_weights has {len(self.reward_weights)} values, and task.reward_funcs "
                f"has {len(self.reward_funcs)}. Give one for each."
            )
        if ("pattern" in self.reward_funcs) != (self.pattern is not None):
            mistakes.append("task.pattern and the reward `pattern` go together. Give both or none.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            mistakes.append(f"task.pattern is not a regular expression: {error}.")
        return mistakes

    def surveyed(self, records: Iterator[dict[str, Any]]) -> Task:
        """Imports the user's code, so that its mistakes show before the launch."""
        user_code.load_all(self)
        return self

    def input_files(self) -> Sequence[Path]:
        return user_code.files_of(self)

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.grpo.shapes import prompt_shapes

        return prompt_shapes(self.max_completion_length, self.has_tools)

    def rollout(self, rows: Sequence[Row], policy: Policy) -> Rollout:
        from isotrain_plugins.grpo.rollout import make_rollout

        return make_rollout(self, rows, policy)

    def loss_from_tokens(self, scores: TokenScores) -> dict[str, Tensor]:
        from isotrain_plugins.grpo.loss import summed_loss

        return summed_loss(self, scores)

    def trial_row(self, row: Row) -> Row:
        import numpy as np

        return replace(row, values=(1.0, 1.0), token_values=np.zeros((len(row.input_ids), 2)))

    def metrics(self, sums: Any, denominator: float) -> dict[str, float]:
        tokens = sums.get("tokens") or 1
        return {name: sums[name] / tokens for name in ("kl", "clipped") if name in sums}

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def logit_temperature(self) -> float:
        return self.temperature

    @property
    def rollouts_per_row(self) -> int:
        return self.num_generations

    @property
    def steps_per_rollout(self) -> int:
        return self.num_iterations

    @property
    def frozen_models(self) -> tuple[str, ...]:
        return ("reference",) if self.beta else ()
