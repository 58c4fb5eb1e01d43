"""Calls the rewards as TRL does, and names the row on which one fails. Only rank 0 does."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from isotrain import Run, UserError
from isotrain_plugins.grpo.episode import Episode
from isotrain_plugins.grpo.tools import accepted
from isotrain_plugins.grpo.user_code import call_all, described, load

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo

Reward = Callable[..., Any]


@dataclass
class Judgement:
    totals: list[float] = field(default_factory=list)  # NaN where no reward applies
    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`
    columns: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`


def judge(
    task: Grpo, episodes: Sequence[Episode], environments: Sequence[Any], run: Run
) -> Judgement:
    judgement, rewards = Judgement(), _rewards(task, environments, run)
    shared = {
        "trainer_state": SimpleNamespace(global_step=run.step, max_steps=run.steps, task=task),
        "log_metric": lambda name, value: judgement.metrics.setdefault(name, []).append(
            float(value)
        ),
        "log_extra": lambda name, values: judgement.columns.setdefault(name, []).extend(values),
    }

    def call(reward: Reward, part: slice) -> Any:
        arguments = _columns(episodes, part) | shared
        if environments:
            arguments["environments"] = environments[part]
        return reward(**accepted(reward, arguments))

    for name, (reward, _) in rewards.items():
        _check_columns(name, reward, [*_columns(episodes, slice(0)), *shared, "environments"])
    calls = [partial(call, reward, slice(None)) for reward, _ in rewards.values()]
    outcomes = call_all(calls, task.timeout)
    for (name, (reward, _)), outcome in zip(rewards.items(), outcomes, strict=True):
        if isinstance(outcome, BaseException):
            where = _failing_row(task, episodes, partial(call, reward))
            raise UserError(f"The reward {name} failed on {where}: {described(outcome)}")
        judgement.by_name[name] = _numbers(name, outcome, episodes)
    weights = [weight for _, weight in rewards.values()]
    for values in zip(*judgement.by_name.values(), strict=True):
        terms = [w * value for w, value in zip(weights, values, strict=True) if value is not None]
        judgement.totals.append(math.fsum(terms) if terms else math.nan)
    if all(map(math.isnan, judgement.totals)):
        raise UserError(
            f"Every reward returned None for the whole batch that starts at {episodes[0].origin}."
        )
    return judgement


def _rewards(task: Grpo, environments: Sequence[Any], run: Run) -> dict[str, tuple[Reward, float]]:
    """Each reward and its weight, by the name under which it is logged."""
    found: dict[str, tuple[Reward, float]] = {}
    weights = task.reward_weights or [1.0] * len(task.reward_funcs)
    for given, weight in zip(task.reward_funcs, weights, strict=True):
        reward, name = load("reward_funcs", given), given.rpartition(":")[2]
        if isinstance(reward, Path):
            from isotrain_plugins.grpo.reward_model import reward_model

            reward, name = reward_model(reward, run), "model"
        found[f"{name}_{len(found) + 1}" if name in found else name] = reward, weight
    if environments and hasattr(environments[0], "get_reward"):
        is_async = inspect.iscoroutinefunction(environments[0].get_reward)
        found[type(environments[0]).__name__] = _awaited_rewards if is_async else _own_rewards, 1.0
    if not found:
        raise UserError(f"{task.environment} has no get_reward. Add it, or set task.reward_funcs.")
    return found


def _own_rewards(environments: Sequence[Any]) -> list[Any]:
    return [environment.get_reward() for environment in environments]


async def _awaited_rewards(environments: Sequence[Any]) -> list[Any]:
    return [await environment.get_reward() for environment in environments]


def _columns(episodes: Sequence[Episode], part: slice) -> dict[str, Any]:
    """A copy, so that a reward which changes its arguments changes nothing else."""
    names = dict.fromkeys(name for episode in episodes for name in episode.record)
    chosen = episodes[part]
    columns = {name: [episode.record.get(name) for episode in chosen] for name in names}
    columns["prompts"] = columns.pop("prompt")
    columns["completions"] = [episode.completion for episode in chosen]
    ids = [list(episode.completion_ids) for episode in chosen]
    return copy.deepcopy(columns) | {"completion_ids": ids}


def _check_columns(name: str, reward: Reward, known: Sequence[str]) -> None:
    for key, parameter in inspect.signature(reward).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and key not in known:
            fix = "Set data.columns.answer=YOURS." if key == "answer" else "Add that column."
            raise UserError(f'The reward {name} takes "{key}", which the data lacks. {fix}')


def _failing_row(task: Grpo, episodes: Sequence[Episode], call: Callable[[slice], Any]) -> str:
    """The reward was given the whole batch, so it is tried again on each prompt by itself."""
    for start in range(0, len(episodes), task.num_generations):
        group = slice(start, start + task.num_generations)
        (outcome,) = call_all([partial(call, group)], task.timeout)
        if isinstance(outcome, BaseException):
            return episodes[start].origin
    return f"the batch that starts at {episodes[0].origin}"


def _numbers(name: str, outcome: Any, episodes: Sequence[Episode]) -> list[float | None]:
    try:
        values = [None if value is None else float(value) for value in outcome]
    except (TypeError, ValueError):
        values = []
    if len(values) != len(episodes):
        raise UserError(
            f"The reward {name} must return a number or None for each of its {len(episodes)} "
            f"completions, and returned {outcome!r:.80}."
        )
    for value, episode in zip(values, episodes, strict=True):
        if value is not None and not math.isfinite(value):
            raise UserError(
                f"The reward {name} returned {value} on {episode.origin}. Return a finite number, "
                "or None where the reward does not apply."
            )
    return values
