"""Nothing that a run has finished is lost."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import get_scheduler

from isotrain import UserError
from isotrain.cli.main import main
from support.adapting import LORA, command, refusal, tiny_meaning, train
from support.reference import assert_identical, read_metrics
from support.tiny import make_rows, save_rows


def words(meaning, folder, *more):
    return ["train", *meaning.overrides(), f"run.dir={folder}", *" ".join(more).split()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_run_without_its_checkpoints_is_finished_and_can_be_used(tmp_path, capsys):
    meaning, run = tiny_meaning(tmp_path, vocab_size=259), tmp_path / "run"
    held_out = save_rows(tmp_path / "held.jsonl", make_rows(3, 1))
    settings = (LORA, f"model.tokenizer=bytes data.eval={held_out}")
    train(meaning, run, *settings)
    uses = (["eval", run], ["generate", run, "--prompt", "a", "--max-tokens", "5"])
    (loss,), answer = (command(capsys, *use) for use in uses)
    shutil.rmtree(run / "checkpoints")
    before = files(run)

    assert command(capsys, *uses[0]) == [pytest.approx(loss, rel=1e-5)]
    assert command(capsys, *uses[1]) == answer
    assert "needs a checkpoint" in refusal(capsys, *uses[0], "plugins.int8.enabled=true")
    assert f"Its result is in {run / 'model'}" in refusal(capsys, "export", run, tmp_path / "out")
    assert main(words(meaning, run, *settings)) == 0
    printed = capsys.readouterr()
    assert "is finished, after 4 steps" in printed.out and "extends" not in printed.out
    for other in (meaning.but(steps=6), meaning.but(lr=0.1)):
        assert f"model.name={run / 'model'}" in refusal(capsys, *words(other, run, *settings))
    save_rows(meaning.data, make_rows(30, seed=2))
    assert "the training data has changed" in refusal(capsys, *words(meaning, run, *settings))
    assert files(run) == before


@pytest.mark.slow
def test_extending_keeps_the_users_files_and_goes_on_learning(tmp_path, capsys):
    meaning, run = tiny_meaning(tmp_path), tmp_path / "run"
    decay = (LORA, "schedule=cosine schedule.warmup_steps=1")
    train(meaning, run, *decay)
    users_files = [
        run / "model" / name for name in ("README.md", "model-q4.safetensors", "adapter/notes")
    ]
    stale = run / "model" / "model-00001-of-00002.safetensors"
    for path in (*users_files, stale):
        path.write_text("mine")

    assert main(words(meaning.but(steps=8), run, *decay)) == 0
    printed = capsys.readouterr().err
    assert "stretched over 8 steps" in printed and "  lr " in printed
    assert not any(f"{name} stands down" in printed for name in ("liger", "partial_transfer"))
    assert [path.read_text() for path in users_files] == ["mine"] * 3 and not stale.exists()
    optimizer = torch.optim.SGD([torch.zeros(1)], meaning.lr)
    share = get_scheduler("cosine", optimizer, 1, 8).lr_lambdas[0]
    rates = [line["lr"] for line in read_metrics(run)[4:]]
    assert rates == pytest.approx([meaning.lr * share(done) for done in range(4, 8)])
    assert main(words(meaning.but(steps=8), run, *decay)) == 0
    assert "is finished" in capsys.readouterr().out


def test_a_warm_up_that_outlasts_the_run_is_warned_of(tmp_path, capsys):
    assert main(words(tiny_meaning(tmp_path), tmp_path / "run", "schedule.warmup_steps=100")) == 0
    assert "warmup_steps=100 outlasts the run's 4 steps" in capsys.readouterr().err


@pytest.mark.slow
def test_checkpoints_and_the_model_may_be_links_to_another_disk(tmp_path):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    meaning, run = tiny_meaning(tmp_path), tmp_path / "run"
    settings = "checkpoint.every=1 cluster.devices=2"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        run.mkdir()
        (run / "checkpoints").symlink_to(Path(disk, "saves"))
        with pytest.raises(UserError, match="Mount or create it"):
            train(meaning, run, settings)
        Path(disk, "saves").mkdir()
        train(meaning.but(steps=3), run, settings)
        (run / "model").symlink_to(shutil.move(run / "model", disk))
        (run / "checkpoints/step-00000003/manifest.json").write_text("damaged")
        train(meaning, run, settings)
        saved = sorted(path.name for path in Path(disk, "saves").iterdir())
        assert saved == ["damaged-checkpoints", "step-00000003", "step-00000004"]
        assert_identical(run, train(meaning, tmp_path / "plain", settings).dir)
