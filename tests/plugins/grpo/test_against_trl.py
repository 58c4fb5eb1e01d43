"""Each loss and gradient norm agrees with TRL's on the same rollouts."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.testing import tiny_run
from support.grpo import grpo_run, rollouts
from support.reference import load_model, read_metrics

pytestmark = pytest.mark.slow

RATE = 0.5


def trl_trainer(options, folder):
    """TRL's own loss method, on an object that has only what the method reads."""
    trl = pytest.importorskip("trl")
    args = trl.GRPOConfig(folder, use_cpu=True, bf16=False, max_completion_length=8, **options)
    trainer = object.__new__(trl.GRPOTrainer)
    vars(trainer).update(vars(args), args=args, _metrics=defaultdict(lambda: defaultdict(list)))
    trainer.epsilon_low, trainer.epsilon_high = args.epsilon, args.epsilon_high or args.epsilon
    trainer.current_gradient_accumulation_steps = args.steps_per_generation
    trainer.aux_loss_enabled = trainer._entropy_bonus_enabled = False
    trainer.accelerator = SimpleNamespace(
        num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x
    )
    return trainer


@pytest.fixture(scope="module")
def start():
    return tiny_run("optimizer.lr=0.01", "train.steps=3").dir / "model"


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 0.05, "epsilon_high": 0.1},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 0.02,
            "beta": 0.2,
        },
        {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.7},
        {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch", "beta": 0.1},
    ],
    ids=lambda options: options.get("loss_type", "dapo"),
)
def test_two_updates_on_one_rollout(tmp_path, start, options):
    trainer = trl_trainer(options, tmp_path)
    words = [f"task.{key}={value}" for key, value in options.items()]
    words += [f"model.name={start}", "model.pretrained=true", "task.num_iterations=2"]
    words += [
        "optimizer=sgd",
        f"optimizer.lr={RATE}",
        "optimizer.weight_decay=0",
        "train.clip=null",
    ]
    words += ["schedule=constant", "schedule.warmup_steps=0", "train.steps=2"]
    run = grpo_run(tmp_path, *words, rewards=["near"])
    lines, model = rollouts(run, 1), load_model(start)
    trainer.model = model.train()

    def log_probs():
        rows = []
        for line in lines:
            ids, first = (
                torch.tensor(line["prompt_ids"] + line["completion_ids"]),
                len(line["prompt_ids"]),
            )
            logits = model(ids[None]).logits[0, first - 1 : -1] / trainer.temperature
            rows.append(logits.log_softmax(1).gather(1, ids[first:, None])[:, 0])
        return pad_sequence(rows, batch_first=True)

    rewards = torch.tensor([line["reward"] or 0.0 for line in lines]).view(-1, 4)
    scored = torch.tensor([line["reward"] is not None for line in lines]).view(-1, 4)
    scales = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards[scored].std() + 1e-4}
    advantages = (rewards - rewards.mean(1, keepdim=True)) / scales.get(trainer.scale_rewards, 1)
    initial = log_probs().detach()
    mask = (initial != 0).long()
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= dict.fromkeys(("old_per_token_logps", "ref_per_token_logps"), initial)
    inputs |= {"advantages": advantages.flatten(), "num_items_in_batch": mask.sum()}
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (log_probs(), initial, None)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for ours in read_metrics(run):
        optimizer.zero_grad()
        (loss := trainer._compute_loss(model, inputs)).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        optimizer.step()
        assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert ours["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert ours["step"] == 2 and (ours["clipped"] > 0 or trainer.loss_type == "dr_grpo")
