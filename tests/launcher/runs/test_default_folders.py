"""The same command finds the same run folder in every release. Never change one of these."""

from pathlib import Path

import pytest

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.config.convert import default_run_dir, saved_text

FOLDERS = {
    "": "tiny-5ae71615",
    "recipe=smollm2-int8": "smollm2-int8-c0ec9325",
    "recipe=llama3-8b-lora data.train=chats.jsonl": "llama3-8b-lora-4e95e34b",
    "recipe=qwen3-8b": "qwen3-8b-87eafcd2",
    "recipe=llama3-70b cluster=slurm": "llama3-70b-ffa8f048",
    "recipe=mistral-7b train.micro_batch=auto": "mistral-7b-5d143200",
    "recipe=mistral-7b train.micro_batch=2": "mistral-7b-3534e48f",
    "recipe=mistral-7b ~train.micro_batch": "mistral-7b-3534e48f",
    "recipe=mistral-7b plugins.recompute.every=2": "mistral-7b-007da114",
    "recipe=mistral-7b plugins.recompute.share=0.5": "mistral-7b-0649c8bd",
    "recipe=mistral-7b plugins.recompute.enabled=false": "mistral-7b-09b6ac2e",
    "recipe=mistral-7b ~plugins.recompute": "mistral-7b-09b6ac2e",
    "recipe=mistral-7b deepspeed.gradient_accumulation_steps=4": "mistral-7b-726570ab",
    "recipe=mistral-7b deepspeed.train_micro_batch_size_per_gpu=4": "mistral-7b-6f29ff0a",
    "recipe=mine.yaml": "mine-9566672f",
}


@pytest.mark.parametrize("command", FOLDERS)
def test_a_command_keeps_its_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("defaults: [llama3-8b-lora]\ntrain: {global_batch: 4}\n")
    assert default_run_dir(compose(command.split())) == Path("runs", FOLDERS[command])


def test_a_saved_config_leads_back_to_its_folder(tmp_path):
    (tmp_path / "config.yaml").write_text(saved_text(compose(["recipe=qwen3-8b"])))
    config = compose([f"recipe={tmp_path / 'config.yaml'}"])
    assert config.train.micro_batch == config.plugins.recompute.share == "auto"
    assert default_run_dir(config).name == FOLDERS["recipe=qwen3-8b"]


@pytest.mark.parametrize("word", ["train=3", "train.steps.x=3", "nope.x=3", "train.micro_batch=no"])
def test_a_former_value_is_checked_like_any_other(word):
    with pytest.raises(UserError, match=r"run\.formerly: "):
        default_run_dir(compose(["recipe=tiny", f"run.formerly.{word}"]))
