"""The same command must find the same run folder in every release."""

import pytest

from isotrain.compose.compose import compose
from isotrain.config.convert import default_run_dir

# As the first release names them. A value here never changes.
FOLDERS = {
    "recipe=gpt2": "gpt2-0d63be8e",
    "recipe=llama3-70b": "llama3-70b-4c4520a9",
    "recipe=llama3-8b-lora": "llama3-8b-lora-b6b8d390",
    "recipe=llama3-8b": "llama3-8b-cf2a0365",
    "recipe=mistral-7b-lora": "mistral-7b-lora-962521b1",
    "recipe=mistral-7b": "mistral-7b-a3bb0311",
    "recipe=qwen3-8b-lora": "qwen3-8b-lora-8d4b9bdd",
    "recipe=qwen3-8b": "qwen3-8b-e674ed3b",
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
    "recipe=tiny data.task=span_corruption": "tiny-326fab0a",
    "recipe=tiny +deepspeed.steps_per_print=5": "tiny-76390a50",
    "recipe=tiny +deepspeed.gradient_clipping=0.5": "tiny-d90e43fd",
    "recipe=tiny train.steps=${train.global_batch}": "tiny-bcfa1cc0",
    "recipe=tiny train.micro_batch=auto train.precision=bf16": "tiny-8c0a4ee1",
    "recipe=tiny data.eval=[b.jsonl,c.jsonl]": "tiny-5a212362",
}


@pytest.mark.parametrize("command", FOLDERS)
def test_the_default_folder_has_its_golden_name(command):
    config = compose(["data.train=a.jsonl", *command.split()])
    assert default_run_dir(config).as_posix() == f"runs/{FOLDERS[command]}"
