"""Advantages and losses, against values worked out by hand, and the built-in rewards."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from isotrain import TokenScores
from isotrain_plugins.grpo import Grpo, builtin_rewards
from isotrain_plugins.grpo.loss import compute_advantages, denominator, summed_loss


def advantages(rewards, **options):
    return compute_advantages(Grpo(**options), np.array(rewards, float)).tolist()


def test_equal_rewards_give_no_advantage():
    assert advantages([[0.35] * 7]) == advantages([[0.1] * 7], scale_rewards="batch") == [[0] * 7]


def test_leaving_one_out_does_not_divide_by_the_others_deviation():
    (found,) = advantages([[0.35] * 7 + [0]], baseline="leave_one_out")
    assert found == pytest.approx([0.05] * 7 + [-0.35])


def test_a_completion_without_a_reward_is_left_out_of_its_group():
    nan = float("nan")
    first, *others = advantages([[1, nan, 3], [nan, nan, nan], [nan, 5, nan]])
    assert first == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-4)
    assert others == [[0] * 3] * 2


@pytest.mark.parametrize(("kind", "expected"), [("dapo", 0.5), ("grpo", 0), ("dr_grpo", 0.1)])
def test_replies_of_one_and_three_tokens(kind, expected):
    task = Grpo(loss_type=kind, max_completion_length=10)
    mask = torch.tensor([[1.0, 0, 0], [1, 1, 1]])
    scores = TokenScores(-mask, mask, torch.zeros(2, 3, 2), torch.tensor([[1.0, 1], [-1, 1]]))
    assert summed_loss(task, scores)["loss"] / denominator(task, 2, 4) == pytest.approx(
        expected, abs=1e-6
    )


def test_the_built_in_rewards():
    chat = [{"role": "assistant", "content": " 12\n"}]
    assert builtin_rewards.exact_match([chat, "12.", "a"], [12, "12", None]) == [1, 0, None]
    given = [["Rome", "Roma"], ["Rome"], 4.0, "4.0", 0, [], float("nan")]
    rewards = builtin_rewards.exact_match(["Roma", "Roma", "4", "4.0", "0", "", "nan"], given)
    assert rewards == [1, 0, 1, 1, 1, None, None]
    assert builtin_rewards.math(["It is 3", "It is 5"], [["2", "3"]] * 2) == [1, 0]
    replies = ["So it is $\\boxed{0.5}$.", "The answer is 1,072.", "It is 71", "3"]
    answers = ["\\frac{1}{2}", "1000 + 72 = 1072\n#### 1,072", 72, ""]
    assert builtin_rewards.math(replies, answers) == [1, 1, 0, None]
    state = SimpleNamespace(task=Grpo(pattern="^<a>.*</a>$", max_completion_length=8))
    assert builtin_rewards.pattern(["<a>\n</a>", "x<a></a>"], state) == [1, 0]
    assert builtin_rewards.length([[0] * n for n in (1, 6, 7, 8)], state) == [0, 0, -0.5, -1]
