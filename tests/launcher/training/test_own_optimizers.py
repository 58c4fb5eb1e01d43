"""Optimizers and schedules that are installed from outside the package."""

import json

import pytest

from isotrain.compose.compose import compose
from isotrain.runtime.runs.naming import default_run_dir
from isotrain.testing import tiny_run
from support.plugin_packages import install, is_imported, refusal

ADAGRAD = """
from isotrain import Optimizer

@dataclass(frozen=True)
class Adagrad(Optimizer):
    name: str = "adagrad"
    start: float = option(0.1, "The first value of the sums.", above=0)
    moments = 1

    def check(self, config):
        return ["adagrad cannot be offloaded."] if config.parallel.offload != "none" else []

    def build(self, groups):
        import torch

        return torch.optim.Adagrad(groups, self.lr, initial_accumulator_value=self.start)
"""
HALVING = """
from isotrain import Schedule

@dataclass(frozen=True)
class Halving(Schedule):
    every: int = option(2, "Steps between two halvings.", minimum=1)

    def after_warmup(self, peak, done):
        return peak / 2 ** (done // self.every)
"""


@pytest.fixture
def adagrad(monkeypatch, tmp_path):
    return install(monkeypatch, tmp_path, "adagrad", ADAGRAD, member=("optimizer", "Adagrad"))


def test_a_member_states_its_options_checks_and_memory(adagrad):
    optimizer = compose(["optimizer=adagrad", "optimizer.start=0.5"]).optimizer
    assert (optimizer.start, optimizer.state_bytes) == (0.5, 4)
    assert "optimizer.start=0 is out of range" in refusal("optimizer=adagrad", "optimizer.start=0")
    assert "or use optimizer=adagrad" in refusal("optimizer.start=1")
    offloaded = ("parallel.zero=1", "parallel.offload=optimizer")
    assert "cannot be offloaded" in refusal("optimizer=adagrad", *offloaded)


def test_a_member_has_a_default_folder_of_its_own(adagrad):
    assert default_run_dir(compose(["optimizer=adagrad"])) != default_run_dir(compose([]))


def test_loading_a_config_imports_no_member_that_it_does_not_choose(adagrad):
    from isotrain.config.convert import from_dict

    assert from_dict({"optimizer": {"name": "sgd", "momentum": 0.5}}).optimizer.momentum == 0.5
    assert not is_imported(adagrad)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import missing_library", "fails to import: ModuleNotFoundError"),
        ("class Odd: ...", "extends isotrain.Optimizer"),
        ("from isotrain import Optimizer\nclass Odd(Optimizer): ...", "must be a @dataclass"),
    ],
)
def test_a_broken_member_fails_only_the_runs_that_choose_it(monkeypatch, tmp_path, code, words):
    install(monkeypatch, tmp_path, "odd", code, member=("optimizer", "Odd"))
    assert words in refusal("optimizer=odd")
    assert compose(["optimizer=sgd"]).optimizer.name == "sgd"
    assert "Did you mean optimizer.betas?" in refusal("optimizer.betaz=1")


def test_a_name_that_two_packages_claim_is_refused(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "sgd", ADAGRAD, member=("optimizer", "Adagrad"))
    assert "claimed by isotrain and isotrain_sgd" in refusal("optimizer=sgd")


def test_a_run_trains_with_both(adagrad, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "halving", HALVING, member=("schedule", "Halving"))
    run = tiny_run("optimizer=adagrad", "schedule=halving", "schedule.every=1")
    steps = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    assert [step["lr"] for step in steps] == [1e-3, 5e-4, 2.5e-4]
    (manifest,) = run.dir.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["optimizer"]["per_element"] == ["sum"]
