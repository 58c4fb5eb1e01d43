"""Branches, `data.skip` and `replay`, which together take a bad record out of a run."""

import json
import shlex
import shutil

import pytest

import isotrain
from isotrain.cli.main import main
from isotrain.testing import tiny_run
from support.adapting import command, refusal
from support.corpus import save_records
from support.faults import local_plugin
from support.grpo import grpo_run
from support.preferences import PAIRS
from support.reference import read_metrics

pytestmark = pytest.mark.slow

SAVING = ("checkpoint.every=2", "checkpoint.keep=all")


def column(run, key):
    return [line.get(key) for line in read_metrics(run)]


def branch(parent, folder, *words):
    return isotrain.train([f"run.branch_from={parent}", f"run.dir={folder}", *words]).dir


def lines_of(capsys, run, step):
    rows = command(capsys, "data", run, "--step", step)
    return [int(row["origin"].rpartition(" ")[2]) for row in rows]


@pytest.fixture(scope="module")
def parent():
    words = ("train.exact=true", "train.steps=6", "model.config.attention_dropout=0.1")
    return tiny_run(*words, *SAVING, "schedule=constant").dir


def test_an_unchanged_branch_equals_its_parent_and_outlives_it(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    words = ("run.branch_step=2", "cluster.devices=2", "parallel.zero=3")
    child = branch(copy, tmp_path / "child", *words, "train.steps=4")
    shutil.rmtree(copy)
    assert branch(copy, child, "train.steps=6") == child
    assert column(child, "digest") == column(parent, "digest")
    assert f"branch_from: {copy}" in (child / "config.yaml").read_text()


def test_a_cool_down_keeps_the_optimizers_state(parent, tmp_path):
    words = ("schedule=wsd", "schedule.stable_steps=4", "train.steps=8", "run.branch_step=4")
    child = branch(parent, tmp_path / "child", *words)
    assert column(child, "lr")[3:] == pytest.approx([1e-3, 1e-3, 8.536e-4, 5e-4, 1.464e-4], 1e-3)
    assert column(child, "digest")[:5] == column(parent, "digest")[:5]


def test_another_batch_goes_on_with_the_next_row(parent, tmp_path, capsys):
    words = ("train.global_batch=4", "run.branch_step=2", "train.epochs=2")
    child = branch(parent, tmp_path / "child", *words)
    left = lines_of(capsys, parent, 3) + lines_of(capsys, parent, 4)
    assert [lines_of(capsys, child, step) for step in (3, 4, 5)] == [left[:4], left[4:8], left[8:]]
    assert lines_of(capsys, child, 6) == lines_of(capsys, parent, 5)[:4]
    assert column(child, "epoch")[4] == 1 and len(read_metrics(child)) == 2 + 3 + 6
    assert command(capsys, "replay", child, "--step", 4)[0]["matches"] is True


def test_other_data_is_taken_from_its_beginning(parent, tmp_path):
    data = save_records(tmp_path / "new.jsonl", [{"text": "a" * n} for n in range(1, 10)])
    words = (f"data.train={data}", "data.shuffle=false", "train.epochs=1")
    assert column(branch(parent, tmp_path / "child", *words), "tokens")[6:] == [28, 17]


def test_a_stream_goes_on_in_another_batch(tmp_path):
    data = save_records(tmp_path / "new.jsonl", [{"text": "a" * n} for n in range(1, 40)])
    words = (f"data.train={data}", "data.stream=true", "data.shuffle=false", "data.eval=null")
    run = tiny_run(*words, "train.steps=2").dir
    more = ("train.global_batch=2", "train.steps=4", "data.skip=[new.jsonl:17]")
    assert column(branch(run, tmp_path / "child", *more), "tokens")[2:] == [15 + 16, 18]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optimizer=sgd", "optimizer.name: adamw -> sgd"),
        ("plugins.lora.enabled=true", "plugins.lora.enabled"),
        ("run.branch_step=3", "It has: 2, 4, 6"),
        ("optimizer.lr=0.1", "would end at step 6"),
        ("data.skip=[counting-0.jsonl:99]", "no training record starts at"),
    ],
)
def test_what_cannot_branch_is_refused_and_leaves_nothing(parent, tmp_path, word, message):
    with pytest.raises(isotrain.UserError, match=message):
        branch(parent, tmp_path / "child", word)
    assert not (tmp_path / "child").exists()


def test_a_plugins_code_may_change(tmp_path):
    body = "@hookimpl\ndef loss_denominator(tokens):\n    return tokens * {}"
    plugin = local_plugin(tmp_path, "scale", body.format(1), "MEANING")
    run = tiny_run(*plugin, *SAVING).dir
    local_plugin(tmp_path, "scale", body.format(2), "MEANING")
    with pytest.raises(isotrain.UserError, match=r"add run\.branch_from="):
        tiny_run(*plugin, f"run.dir={run}")
    child = branch(run, tmp_path / "child", "run.branch_step=2")
    assert column(child, "loss")[2] == pytest.approx(column(run, "loss")[2] / 2)


def test_three_commands_take_a_bad_record_out_of_ten_thousand(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    records = [{"text": "abcd" * (2 + n % 3)} for n in range(10_000)]
    records[6234] = {"text": "Zq#~9!Xk@7Zq#~9!Xk@7Zq#~9!Xk@7"}
    words = (f"data.train={save_records(tmp_path / 'notes.jsonl', records)}", "data.eval=null")
    words += ("train.exact=true", "data.shuffle=false", "optimizer.lr=0.02", "train.epochs=1")
    words += ("train.global_batch=200", "checkpoint.every=15", "checkpoint.keep=all")
    words += ("model.config.num_hidden_layers=1", "data.pack=false", "schedule=constant")
    run = tiny_run(*words, "cluster.devices=2", "parallel.zero=3", "run.dir=first").dir
    losses = column(run, "loss")
    assert max(range(25, 50), key=lambda at: losses[at] / losses[at - 1]) + 1 == 32
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}

    assert 6235 in lines_of(capsys, run, 32)
    assert main(["replay", "first", "--step", "32"]) == 0
    report = capsys.readouterr().out.splitlines()
    assert "from step 30, matches the log" in report[0] and "notes.jsonl, line 6235" in report[5]
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert main([*shlex.split(report[-1])[1:], "run.dir=second", "train.steps=34"]) == 0

    mended = column(tmp_path / "second", "loss")
    assert mended[:31] == losses[:31] and losses[31] > 1.2 * losses[30]
    assert mended[31] < 1.05 * mended[30]
    expected = column(run, "tokens")[:34]
    expected[31] -= 30
    assert column(tmp_path / "second", "tokens") == expected


def test_a_rows_gradient_is_its_part_of_the_steps(tmp_path, capsys):
    import torch

    from support.adapting import tiny_meaning, train
    from support.reference import load_model, mean_loss

    meaning = tiny_meaning(tmp_path).but(steps=2, global_batch=3)
    run = train(meaning, tmp_path / "run", "cluster.devices=2 parallel.pipeline=2").dir
    (result,) = command(capsys, "replay", run, "--step", 1)
    rows = [json.loads(line) for line in meaning.data.read_text().splitlines()[:3]]
    model, expected = load_model(meaning.model), []
    for number, row in enumerate(rows, 1):
        loss, tokens = mean_loss(model, [row])
        share = loss * tokens / column(run, "tokens")[0]
        norm = torch.nn.utils.get_total_norm(torch.autograd.grad(share, [*model.parameters()]))
        expected.append((norm.item(), loss.item(), number))
    assert result["matches"] is True
    for row, (norm, loss, number) in zip(result["rows"], sorted(expected)[::-1], strict=True):
        assert (row["grad_norm"], row["loss"]) == pytest.approx((norm, loss), rel=1e-4)
        assert row["origin"].endswith(f"line {number}")
    meaning.data.write_text(json.dumps(rows[0]) + "\n")
    assert "training data has changed" in refusal(capsys, "replay", run, "--step", 1)


def test_replay_tells_when_the_log_differs(parent, tmp_path, capsys):
    run = shutil.copytree(parent, tmp_path / "run")
    log = run / "metrics.jsonl"
    log.write_text(log.read_text().replace(column(run, "digest")[3], "0" * 16))
    assert main(["replay", str(run), "--step", "4"]) == 1
    assert "does not match" in capsys.readouterr().out
    assert "no step 7" in refusal(capsys, "replay", run, "--step", 7)


def test_a_skipped_pair_leaves_its_batch_even_empty(tmp_path, capsys):
    data = save_records(tmp_path / "pairs.jsonl", PAIRS[:5])
    words = ("task=dpo", f"data.train={data}", "data.eval=null", "data.shuffle=false")
    words += ("train.global_batch=2", "data.skip=[pairs.jsonl:2,pairs.jsonl:5]")
    run = tiny_run(*words, "cluster.devices=2").dir
    assert [lines_of(capsys, run, step) for step in (1, 2, 3)] == [[1], [3, 4], []]
    assert column(run, "loss")[0] == pytest.approx(0.6931, abs=1e-4)
    (result,) = command(capsys, "replay", run, "--step", 2)
    assert result["matches"] is True and len(result["rows"]) == 2


def test_a_step_of_grpo_replays_with_its_prompts_lines(tmp_path, capsys):
    run = grpo_run(tmp_path, "train.exact=true", "task.num_iterations=2", "checkpoint.every=1")
    (result,) = command(capsys, "replay", run, "--step", 3)
    assert result["matches"] is True and "prompts.jsonl, line" in result["rows"][0]["origin"]
