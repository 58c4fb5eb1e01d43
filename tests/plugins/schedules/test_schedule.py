import pytest
import torch
import transformers

from isotrain_plugins.schedules import Constant, Cosine, Linear, WarmupStableDecay

PEAK, STEPS = 1e-3, 20


@pytest.mark.parametrize(
    ("schedule", "name", "extra"),
    [
        (Cosine("cosine", 3), "cosine", {}),
        (Cosine("cosine", 3, min_lr=1e-4), "cosine_with_min_lr", {"min_lr": 1e-4}),
        (Linear("linear", 0), "linear", {}),
        (Linear("linear", 4), "linear", {}),
        (Constant("constant", 5), "constant_with_warmup", {}),
        (WarmupStableDecay("wsd", 2), "warmup_stable_decay", {"num_decay_steps": 2}),
        (
            WarmupStableDecay("wsd", 4, min_lr=1e-4, decay_steps=6),
            "warmup_stable_decay",
            {"num_decay_steps": 6, "min_lr_ratio": 0.1},
        ),
    ],
)
def test_rates_are_those_of_transformers(schedule, name, extra):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    reference = transformers.get_scheduler(name, optimizer, schedule.warmup_steps, STEPS, extra)
    for step in range(1, STEPS + 1):
        assert schedule.settled(STEPS).rate(PEAK, step) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize(
    "schedule", [Cosine("cosine", min_lr=1e-4), WarmupStableDecay("wsd", min_lr=1e-4)]
)
def test_an_extended_run_stays_at_the_floor(schedule):
    extended = schedule.settled(STEPS).settled(3 * STEPS)
    rates = {extended.rate(PEAK, step) for step in range(STEPS + 1, 3 * STEPS)}
    assert rates == {1e-4}
