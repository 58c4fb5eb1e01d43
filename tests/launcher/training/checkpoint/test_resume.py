"""A resumed run follows the uninterrupted one, on its own layout or another."""

import shutil

import pytest
import torch

import isotrain
from isotrain.testing import tiny_run
from isotrain.training.checkpoint.catalog import checkpoint_at
from isotrain.training.checkpoint.reader import CheckpointReader
from support.families import DEEPSEEK
from support.faults import local_plugin, stop_after
from support.reference import (
    assert_follows,
    assert_identical,
    curve_of,
    load_model,
    plain_loop,
    read_metrics,
)
from support.tiny import make_rows, save_rows

pytestmark = pytest.mark.slow


def train(meaning, folder, *overrides):
    words = [word for text in overrides for word in text.split()]
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *words])


def interrupted(meaning, folder, step, *overrides):
    with pytest.raises(isotrain.RunStopped):
        train(meaning, folder, *overrides, *stop_after(folder.parent, step))
    assert len(read_metrics(folder)) == step


def test_each_step_may_run_on_another_layout(meaning, tmp_path):
    layouts = [
        "cluster.devices=2 parallel.zero=2",
        "cluster.devices=3 parallel.zero=3 train.micro_batch=1",
        "cluster.devices=2 parallel.zero=3 parallel.offload=all",
        "cluster.devices=2 parallel.zero=0",
        "cluster.devices=3 parallel.zero=1",
        "cluster.devices=1 parallel.zero=0",
    ]
    for step, layout in enumerate(layouts, 1):
        train(meaning.but(steps=step), tmp_path, layout)
    assert_follows(tmp_path, plain_loop(meaning), loss=1e-5, norm=1e-5, weights=5e-5)


@pytest.mark.parametrize(
    ("layout", "stop"),
    [
        ("cluster.devices=2 parallel.zero=3 train.precision=bf16", 4),  # in the second epoch
        ("cluster.devices=2 parallel.zero=1 optimizer=adamw_8bit", 3),  # at the first one's end
        ("train.precision=bf16 optimizer=sgd optimizer.momentum=0.9", 2),
    ],
)
def test_the_same_layout_resumes_bit_for_bit(meaning, tmp_path, layout, stop):
    options = f"{layout} data.shuffle=true model.config.attention_dropout=0.1 schedule=cosine"
    train(meaning, tmp_path / "whole", options)
    interrupted(meaning, tmp_path / "run", stop, options)
    train(meaning, tmp_path / "run", options)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_the_8bit_optimizer_moves_between_layouts(meaning, tmp_path):
    train(meaning.but(steps=3), tmp_path, "optimizer=adamw_8bit")
    train(meaning, tmp_path, "optimizer=adamw_8bit cluster.devices=2 parallel.zero=3")
    expected = plain_loop(meaning)
    # Against 32-bit Adam. A rounded moment moves a weight by a fraction of a step of 1e-3.
    assert_follows(tmp_path, expected, loss=2e-3, norm=1e-2, weights=3e-3)
    assert curve_of(tmp_path).losses != pytest.approx(expected.losses, abs=1e-6)


def test_a_longer_run_keeps_its_schedule_and_a_finished_one_is_left_alone(meaning, tmp_path, capfd):
    schedule = "schedule=linear schedule.min_lr=2e-4"
    train(meaning.but(steps=4), tmp_path / "run", schedule)
    (tmp_path / "run").rename(moved := tmp_path / "moved")
    moved_data = shutil.copy(meaning.data, tmp_path / "same-rows.jsonl")
    train(meaning.but(data=moved_data), moved, schedule)
    rates = [line["lr"] for line in read_metrics(moved)]
    assert rates == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4, 2e-4])

    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*") if path.is_file()}
    capfd.readouterr()
    assert train(meaning, moved, schedule).summary["steps"] == 6
    assert "finished" in "".join(capfd.readouterr())
    assert before == {path: path.stat().st_mtime_ns for path in moved.rglob("*") if path.is_file()}


def test_another_meaning_is_refused_by_name(meaning, tmp_path):
    data = shutil.copy(meaning.data, tmp_path / "rows.jsonl")
    meaning, run = meaning.but(data=data, steps=2), tmp_path / "run"
    train(meaning, run)
    saved = (run / "config.yaml").read_text()
    with pytest.raises(
        isotrain.UserError, match=r"(?s)train\.seed: 0 -> 1.*optimizer\.lr.*isotrain export"
    ):
        train(meaning.but(lr=0.1), run, "train.seed=1")
    with pytest.raises(isotrain.UserError, match="already trained 2 steps"):
        train(meaning.but(steps=1), run)
    save_rows(data, make_rows(10, seed=1))
    with pytest.raises(isotrain.UserError, match=r"data\.train: the content"):
        train(meaning, run)
    assert (run / "config.yaml").read_text() == saved
    assert len(read_metrics(run)) == 2


def test_plugins_get_their_state_back(meaning, tmp_path):
    counter = local_plugin(
        tmp_path,
        "counter",
        """
        @hookimpl
        def after_step(metrics, run):
            state = run.state("counter")
            state["sum"] = state.get("sum", torch.zeros(2)) + run.step
            state["seen"] = [*state.get("seen", []), run.step]
            metrics["sum"] = state["sum"][0]

        @hookimpl
        def save_state(run):
            return run.state("counter")

        @hookimpl
        def load_state(state, run):
            run.state("counter").update(state)

        @hookimpl
        def report(run):
            return run.state("counter")
        """,
    )
    train(meaning.but(steps=2), tmp_path / "run", *counter)
    summary = train(meaning.but(steps=4), tmp_path / "run", *counter).summary
    assert [line["sum"] for line in read_metrics(tmp_path / "run")] == [1, 3, 6, 10]
    assert summary["plugins"]["counter"] == {"sum": [10, 10], "seen": [1, 2, 3, 4]}


def test_a_stop_in_the_last_evaluation_is_made_up_for(meaning, tmp_path):
    stop_in_evaluation = local_plugin(
        tmp_path,
        "stop",
        """
        @hookimpl
        def transform_model(model, run):
            def stop(module, inputs):
                if not module.training:
                    signal.raise_signal(signal.SIGUSR1)

            model.get_input_embeddings().register_forward_pre_hook(stop)
        """,
    )
    # These would stand down beside that plugin alone, and the two runs would round differently.
    off = "plugins.unpad.enabled=false plugins.fused_layers.enabled=false"
    evaluate = f"data.eval={meaning.data} {off}"
    meaning, run = meaning.but(steps=2), tmp_path / "run"
    with pytest.raises(isotrain.RunStopped):
        train(meaning, run, evaluate, *stop_in_evaluation)
    assert ["eval_loss" in line for line in read_metrics(run)] == [False, False]
    resumed, whole = train(meaning, run, evaluate), train(meaning, tmp_path / "whole", evaluate)
    assert_identical(run, whole.dir)
    assert resumed.summary["eval_loss"] == whole.summary["eval_loss"] > 0


@pytest.mark.slow
def test_a_plugins_state_for_each_element_moves_between_layouts(meaning, tmp_path):
    body = """
        @hookimpl
        def after_update(run):
            weights = run.trained.shards()
            for name, total in run.trained.shards("total").items():
                total.add_(weights[name])
    """
    options = [f"run.dir={tmp_path / 'run'}", *local_plugin(tmp_path, "adder", body)]
    for steps, layout in ((1, []), (2, ["cluster.devices=2", "parallel.zero=1"])):
        run = isotrain.train([*meaning.but(steps=steps).overrides(), *options, *layout]).dir
    first, second = (CheckpointReader(checkpoint_at(run, step)) for step in (1, 2))
    for name in second.parameters:
        expected = first.whole(name) + second.whole(name)
        assert torch.equal(second.whole(name, "state/total"), expected)


@pytest.mark.slow
def test_a_buffer_that_a_later_stage_changes_is_saved(tmp_path):
    count = """
        @hookimpl
        def transform_model(model):
            def count(gate, inputs):
                gate.e_score_correction_bias += 1

            model.model.layers[-1].mlp.gate.register_forward_pre_hook(count)
    """
    words = f"{DEEPSEEK} cluster.devices=2 parallel.pipeline=2 train.micro_batch=7 data.eval=null"
    run = tiny_run(*words.split(), *local_plugin(tmp_path, "count", count)).dir
    gate = load_model(run / "model").model.layers[-1].mlp.gate
    assert set(gate.e_score_correction_bias.tolist()) == {3}


def test_state_that_only_some_groups_have_is_saved(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nimport isotrain, torch\n"
        "@dataclass(frozen=True)\nclass Mine(isotrain.Optimizer):\n"
        "    def build(self, groups):\n"
        "        return torch.optim.SGD([groups[0] | {'momentum': 0.9}, *groups[1:]], self.lr)\n"
    )
    words = (f"optimizer={file}", "optimizer.weight_decay=0.1", "schedule=constant")
    whole = tiny_run(*words, "train.steps=4")
    tiny_run(*words, "train.steps=2", f"run.dir={tmp_path / 'parts'}")
    parts = tiny_run(*words, "train.steps=4", f"run.dir={tmp_path / 'parts'}")
    assert_identical(parts.dir, whole.dir)
