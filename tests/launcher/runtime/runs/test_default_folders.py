"""The same command finds the same run folder in every release."""

from pathlib import Path

import pytest

from isotrain.compose.compose import compose
from isotrain.config.convert import saved_form
from isotrain.config.yaml_file import dump_yaml
from isotrain.runtime.runs.naming import default_run_dir

# As Isotrain 0.1 named them, with data.train=a.jsonl. A value here never changes.
FORMER = {
    "recipe=gpt2": "gpt2-0d63be8e",
    "recipe=shakespeare": "shakespeare-1a1507d8",
    "recipe=smollm2-int8": "smollm2-int8-a9549f30",
    "recipe=smollm2-lora": "smollm2-lora-776a7ba6",
    "recipe=smollm2": "smollm2-7d190003",
    "recipe=t5-span-corruption": "t5-span-corruption-b81ab9aa",
    "recipe=t5-translation": "t5-translation-d83df0b7",
    "recipe=tiny": "tiny-f90f66bb",
    "recipe=tiny optimizer=sgd": "tiny-171290e8",
    "recipe=tiny optimizer=adamw_8bit optimizer.lr=1e-4": "tiny-72da0192",
    "recipe=tiny optimizer.betas=[0.8,0.9] optimizer.weight_decay=0": "tiny-59074d7c",
    "recipe=tiny schedule=cosine schedule.min_lr=1e-5": "tiny-bf788c91",
    "recipe=tiny schedule=constant": "tiny-165587ed",
    "recipe=tiny schedule=wsd": "tiny-901529e5",
    "recipe=tiny cluster=slurm cluster.hosts=2": "tiny-5b73eb4d",
    "recipe=tiny cluster=ssh cluster.nodes=[a,b]": "tiny-5b73eb4d",
    "recipe=tiny cluster.devices=4 parallel.tensor=2 parallel.pipeline=2 parallel.zero=1": (
        "tiny-aadbc78e"
    ),
    "recipe=tiny plugins.lora.enabled=true plugins.lora.rank=4": "tiny-1ac51e59",
    "recipe=tiny plugins.int8.enabled=true plugins.lora.enabled=true": "tiny-804cd31d",
    "recipe=tiny plugins.recompute.enabled=true plugins.recompute.share=0.5": "tiny-3bf23aba",
    "recipe=tiny plugins.unpad.enabled=false": "tiny-1e2269f2",
    "recipe=tiny run.name=2024_01": "2024_01-8ec4243b",
    "recipe=tiny run.name=007 train.seed=7": "007-72448f12",
    "recipe=tiny +model.config.rope_theta=1e6": "tiny-5515b1b4",
    "recipe=tiny task=span_corruption": "tiny-326fab0a",
    "recipe=tiny +deepspeed.steps_per_print=5": "tiny-76390a50",
    "recipe=tiny +deepspeed.gradient_clipping=0.5": "tiny-d90e43fd",
    "recipe=tiny train.steps=${train.global_batch}": "tiny-bcfa1cc0",
    "recipe=tiny train.micro_batch=auto train.precision=bf16": "tiny-8c0a4ee1",
    "recipe=tiny data.eval=[b.jsonl,c.jsonl]": "tiny-5a212362",
    "recipe=tiny train.micro_batch=2": "tiny-379d4b04",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder_of(command):
    return default_run_dir(compose(command.split())).name


def store_as_formerly(name, command, formerly):
    values = saved_form(compose(command.split()))
    values["data"]["task"], values["run"]["formerly"] = "causal", formerly
    del values["task"]
    Path("runs", name).mkdir(parents=True)
    Path("runs", name, "config.yaml").write_text(dump_yaml(values))


def test_the_name_is_fixed_for_ever():
    assert folder_of("recipe=tiny") == "tiny-3f56316c"
    assert folder_of("recipe=tiny task=dpo plugins.lora.enabled=true") == "tiny-1d72fc6b"


def test_it_follows_the_meaning_alone():
    layout = "cluster.devices=2 parallel.zero=3 plugins.recompute.enabled=true checkpoint.every=5"
    assert folder_of(layout) == folder_of("") != folder_of("train.seed=1")
    assert folder_of("optimizer=sgd") != folder_of("")


@pytest.mark.parametrize("command", FORMER)
def test_a_command_finds_its_former_folder(command):
    Path("runs", FORMER[command]).mkdir(parents=True)
    assert folder_of(f"data.train=a.jsonl {command}") == FORMER[command]


def test_a_sweep_finds_its_former_folder():
    Path("runs/tiny-5ae71615-sweep").mkdir(parents=True)
    assert default_run_dir(compose([]), "-sweep").name == "tiny-5ae71615-sweep"


def test_another_layout_finds_a_former_folder_and_another_meaning_does_not():
    job = "recipe=tiny data.train=a.jsonl"
    store_as_formerly("tiny-1e2269f2", f"{job} plugins.unpad.enabled=false", {})
    assert folder_of(f"{job} cluster.devices=2") == "tiny-1e2269f2"
    assert folder_of(f"{job} train.precision=fp32") != "tiny-1e2269f2"


def test_so_does_a_recipe_whose_folder_was_named_by_values_that_it_once_had():
    formerly = {"train": {"micro_batch": 1}, "plugins": {"recompute": {"share": 1.0}}}
    store_as_formerly("qwen3-8b-87eafcd2", "recipe=qwen3-8b", formerly)
    assert folder_of("recipe=qwen3-8b") == "qwen3-8b-87eafcd2"


def test_a_folder_that_cannot_be_read_is_passed_by():
    Path("runs/tiny-00000000").mkdir(parents=True)
    Path("runs/tiny-00000000/config.yaml").write_text("model: [")
    assert folder_of("recipe=tiny") == "tiny-3f56316c"
