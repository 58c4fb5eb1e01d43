"""A run keeps to the model that it began from, and each rank reads little more than it keeps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.config.sections.model import ModelConfig
from isotrain.model import hub
from support.adapting import LORA, refusal, tiny_meaning, train
from support.faults import local_plugin
from support.reference import assert_follows, assert_identical, load_model, plain_loop

OLD, NEW = "a" * 40, "b" * 40


def change_weights(folder):
    model = load_model(folder)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    model.save_pretrained(folder.with_name("changed"))
    (folder.with_name("changed") / "model.safetensors").replace(folder / "model.safetensors")


@pytest.mark.slow
def test_a_run_stays_on_its_commit_when_the_branch_moves(tmp_path, monkeypatch):
    meaning, repository = tiny_meaning(tmp_path), tmp_path / "cache/models--owner--tiny"
    for commit in (OLD, NEW):
        shutil.copytree(meaning.model, repository / "snapshots" / commit)
    change_weights(repository / "snapshots" / NEW)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    on_hub, run, bytes_ = meaning.but(model="owner/tiny"), tmp_path / "run", "model.tokenizer=bytes"

    train(on_hub.but(steps=2), run, LORA, bytes_)
    (repository / "refs/main").write_text(NEW)
    train(on_hub, run, LORA, bytes_)
    assert_identical(run, train(meaning, tmp_path / "local", LORA, bytes_).dir)
    assert json.loads((run / "model/adapter/adapter_config.json").read_text())["revision"] == OLD
    subprocess.run([sys.executable, "-m", "isotrain", "export", run, tmp_path / "out"], check=True)
    exported = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "out", run / "model")
    )
    torch.testing.assert_close(*exported, atol=0, rtol=0)


@pytest.mark.slow
def test_an_adapter_is_not_put_on_a_base_that_has_changed(tmp_path, capsys):
    meaning = tiny_meaning(tmp_path).but(steps=1)
    adapted = train(meaning, tmp_path / "lora", LORA).dir
    full = train(meaning, tmp_path / "full").dir
    change_weights(meaning.model)
    for words in (
        ["export", adapted, tmp_path / "out"],
        ["eval", adapted, f"data.eval={meaning.data}"],
    ):
        assert "is no longer the model that" in refusal(capsys, *words)
    assert main(["export", str(full), str(tmp_path / "whole")]) == 0

    (adapted / "description/source.json").unlink()  # A run may lack this file.
    assert "is no longer the model that" in refusal(capsys, "export", adapted, tmp_path / "out")


def test_a_failed_download_is_not_called_a_missing_file(monkeypatch):
    def unreachable(*_, **__):
        raise OSError("We couldn't connect")

    monkeypatch.setattr(hub, "cached_files", unreachable)
    with pytest.raises(UserError, match="could not be downloaded: We couldn't connect"):
        hub._shards(ModelConfig(name="owner/tiny"), ["1.safetensors", "2.safetensors"])


def test_weights_in_torchs_older_format_load(tmp_path):
    meaning = tiny_meaning(tmp_path).but(steps=1)
    expected, file = plain_loop(meaning), meaning.model / "model.safetensors"
    torch.save(
        load_file(file), meaning.model / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )
    file.unlink()
    if torch.__version__ < "2.16":
        assert_follows(train(meaning, tmp_path / "run").dir, expected)
    else:
        with pytest.raises(UserError, match="Convert it to safetensors"):
            train(meaning, tmp_path / "run")


COUNTER = """
    def read():
        return int(open("/proc/self/io").read().split()[1])

    @hookimpl
    def configure_deepspeed(run):
        from isotrain.training import assembly

        load = assembly.load_weights

        def counted(*given):
            run.weights._stored  # opening the files also imports code
            before = read()
            load(*given)
            run.state("reads")["bytes"] = read() - before

        assembly.load_weights = counted

    @hookimpl
    def report(run):
        return run.state("reads")
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of reads")
@pytest.mark.parametrize(
    ("split", "share"), [("parallel.zero=3", 0.55), ("parallel.tensor=2", 0.75)]
)
def test_a_rank_reads_its_part_and_a_resume_reads_nothing(tmp_path, split, share):
    meaning = tiny_meaning(tmp_path, hidden_size=256, intermediate_size=768, head_dim=64).but(
        lr=0.05
    )
    counter = local_plugin(tmp_path, "reads", COUNTER)
    size = (meaning.model / "model.safetensors").stat().st_size
    reads = []
    for steps in (1, 2):
        run = train(
            meaning.but(steps=steps), tmp_path / "run", "cluster.devices=2", split, *counter
        )
        reads.append(run.summary["plugins"]["reads"]["bytes"] / size)
    assert 0.45 < reads[0] < share and reads[1] < 0.05
    assert_follows(run.dir, plain_loop(meaning.but(steps=2)))
