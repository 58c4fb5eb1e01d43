"""A step of GRPO: sample, judge, and turn the completions that teach something into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from isotrain import IGNORE, Completion, Policy, Rollout, Row, UserError
from isotrain_plugins.grpo import rollout_files
from isotrain_plugins.grpo.episode import Episode
from isotrain_plugins.grpo.loss import compute_advantages, denominator
from isotrain_plugins.grpo.rewards import Judgement, judge
from isotrain_plugins.grpo.tools import Toolbox
from isotrain_plugins.grpo.user_code import load

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo


def make_rollout(task: Grpo, rows: Sequence[Row], policy: Policy) -> Rollout:
    toolbox = Toolbox(task, policy)
    episodes = [
        Episode(dict(row.record or {}), origin, row.input_ids[:-1].tolist())
        for row, origin in zip(rows, policy.origins, strict=True)
        for _ in range(task.num_generations)
    ]
    episodes = _played(task, episodes, policy, toolbox)
    judgement = policy.once(lambda: judge(task, episodes, toolbox.environments, policy.run))
    rewards = np.reshape(judgement.totals, (-1, task.num_generations))
    advantages = compute_advantages(task, rewards).flatten().tolist()
    if policy.is_training and policy.run.rank == 0:
        rollout_files.write(task, policy, episodes, judgement, advantages)

    counted = [
        (episode, advantage)
        for episode, advantage in zip(episodes, advantages, strict=True)
        if not (task.mask_truncated_completions and episode.is_truncated)
    ]
    # Without the KL term, a completion that has no advantage has no loss and no gradient.
    taught = [(episode, advantage) for episode, advantage in counted if advantage or task.beta]
    made, gaps = _training_rows(task, taught, policy)
    metrics = _metrics(episodes, judgement, advantages)
    metrics |= {"sampler_gap": gaps, "tool_failures": toolbox.failures}
    tokens = sum(sum(episode.is_sampled) for episode, _ in counted)
    return Rollout(made, denominator(task, len(episodes), tokens), metrics)


def _played(task: Grpo, episodes: list[Episode], policy: Policy, toolbox: Toolbox) -> list[Episode]:
    if task.has_tools:
        episodes = policy.once(partial(toolbox.start, episodes))
    for turn in count():
        going_on = [number for number, episode in enumerate(episodes) if not episode.is_over]
        if not going_on:
            break
        completions = _sampled(task, [episodes[number] for number in going_on], policy)
        texts = {}
        for number, completion in zip(going_on, completions, strict=True):
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            text = policy.run.tokenizer.decode(completion.token_ids, **options)
            episodes[number].add_turn(completion, text)
            texts[number] = completion.text  # A call may be marked with special tokens.
        if task.has_tools and turn != task.max_tool_calling_iterations:
            episodes = policy.once(partial(toolbox.respond, episodes, texts))
    return episodes


def _sampled(task: Grpo, episodes: list[Episode], policy: Policy) -> list[Completion]:
    prompts = [episode.prompt_ids + episode.completion_ids for episode in episodes]
    room = [task.max_completion_length - len(episode.completion_ids) for episode in episodes]
    sampler = load("sampler", task.sampler) if task.sampler else None
    completions = policy.complete(prompts, room, task.temperature, task.top_p, task.top_k, sampler)
    for completion, most in zip(completions, room, strict=True):
        if not 0 < len(completion.token_ids) == len(completion.log_probs) <= most:
            raise UserError(
                f"task.sampler={task.sampler} must return from 1 to max_tokens token ids for a "
                "request, and a log-probability for each."
            )
    return completions


def _training_rows(
    task: Grpo, taught: list[tuple[Episode, float]], policy: Policy
) -> tuple[list[Row], list[float]]:
    """Also returns, for each row, how far another sampler's log-probabilities are from ours."""
    if not taught:  # The step still happens, with a gradient of 0, as it would with every row.
        return [task.trial_row(Row(np.zeros(2, np.int64), np.full(2, IGNORE)))], []
    rows = [episode.row() for episode, _ in taught]
    zeros = [np.zeros(len(row.input_ids)) for row in rows]
    old = policy.log_probs(rows) if task.num_iterations > 1 or task.sampler else zeros
    reference = policy.log_probs(rows, reference=True) if task.beta else zeros
    made, gaps = [], []
    for number, (episode, advantage) in enumerate(taught):
        ratio = 1.0
        if task.sampler:
            differences = old[number][len(episode.prompt_ids) :] - episode.log_probs
            gaps.append(float(np.abs(differences[episode.is_sampled]).mean()))
            is_within = differences.sum() <= math.log(task.sampler_ratio_limit)
            ratio = math.exp(differences.sum()) if is_within else 0.0
        by_token = np.stack([old[number], reference[number]], 1)
        made.append(replace(rows[number], values=(advantage, ratio), token_values=by_token))
    return made, gaps


def _metrics(
    episodes: list[Episode], judgement: Judgement, advantages: list[float]
) -> dict[str, Any]:
    return {
        **judgement.metrics,
        "reward": [total for total in judgement.totals if not math.isnan(total)],
        **{
            f"reward/{name}": [value for value in values if value is not None]
            for name, values in judgement.by_name.items()
        },
        "completion_length": [sum(episode.is_sampled) for episode in episodes],
        "entropy": [entropy for episode in episodes for entropy in episode.entropies],
        "truncated": [episode.is_truncated for episode in episodes],
        "no_advantage": [not advantage for advantage in advantages],
    }
