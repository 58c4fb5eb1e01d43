"""Runs jobs in axolotl and LLaMA-Factory, imports them, and compares tokens, losses and time.

python benchmarks/import_peers.py AXOLOTL_PYTHON LLAMA_FACTORY_PYTHON ALPACA.json SHAREGPT.json

Each tool is in a venv of its own. The rows keep their order, so every step is compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import yaml
from tokenizers import Regex, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M"
STEPS = 10
AXOLOTL = {
    "dataset_prepared_path": "tokens",
    "output_dir": "theirs",
    "curriculum_sampling": True,
    "max_steps": STEPS,
    "warmup_steps": 2,
    "micro_batch_size": 4,
    "gradient_accumulation_steps": 1,  # With more, axolotl takes the mean of the passes' means.
    "bf16": False,
    "tf32": False,
    "logging_steps": 1,
    "save_steps": STEPS,
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "attn_implementation": "sdpa",
}
LLAMA_FACTORY = {
    "do_train": True,
    "dataset": "rows",
    "dataset_dir": ".",
    "tokenized_path": "tokens",
    "output_dir": "theirs",
    "disable_shuffling": True,
    "max_steps": STEPS,
    "gradient_accumulation_steps": 4,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "save_steps": STEPS,
    "report_to": "none",
}


def tiny_model(folder):
    """A small Llama and an adapter. SmolLM2's tokenizer gets Llama 3's markers and line feeds."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(f"{SMOL}-Instruct")
    backend = tokenizer.backend_tokenizer
    line_feeds = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([line_feeds, backend.pre_tokenizer])
    markers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL, **sizes)).float()
    model.save_pretrained(folder / "tiny")
    tokenizer.save_pretrained(folder / "tiny")
    # Each tool would draw a new adapter's values in its own way.
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(model, lora).save_pretrained(
        folder / "adapter", save_embedding_layers=False
    )


def jobs(folder, alpaca, chats):
    tiny = str(folder / "tiny")
    sharegpt = {"field_messages": "conversations"}
    sharegpt["message_property_mappings"] = {"role": "from", "content": "value"}
    yield (
        "axolotl: ShareGPT chats, the tokenizer's template, LoRA",
        chats,
        AXOLOTL
        | {
            "base_model": tiny,
            "datasets": [{"path": "rows.json", "type": "chat_template", **sharegpt}],
            "sequence_len": 768,
            "adapter": "lora",
            "lora_model_dir": str(folder / "adapter"),
            "lora_r": 4,
            **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},
            "lora_alpha": 8,
            "lora_target_linear": True,
            "learning_rate": 1e-2,
            "lr_scheduler": "linear",
        },
    )
    yield (
        "LLaMA-Factory: Alpaca records, Llama 3's template, all weights",
        alpaca,
        LLAMA_FACTORY
        | {
            "model_name_or_path": tiny,
            "template": "llama3",
            "finetuning_type": "full",
            "learning_rate": 3e-3,
            "weight_decay": 0.1,
            "lr_scheduler_type": "cosine",
            "warmup_ratio": 0.2,
        },
    )
    yield (
        "axolotl: Alpaca's prompt, SmolLM2-135M, all weights",
        alpaca,
        AXOLOTL
        | {
            "base_model": SMOL,
            "datasets": [{"path": "rows.json", "type": "alpaca"}],
            "special_tokens": {"pad_token": "<|endoftext|>"},
            "sequence_len": 384,
            "learning_rate": 1e-4,
        },
    )


def run(folder, *command):
    """Returns what the command prints, and the seconds that it takes."""
    environment = os.environ | {
        "AXOLOTL_DO_NOT_TRACK": "1",
        "ISOTRAIN_CACHE": str(folder / "cache"),
    }
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout, time.perf_counter() - started


def theirs(folder, job, pythons):
    if "base_model" in job:
        _, seconds = run(folder, pythons[0], "-m", "axolotl.cli.train", "job.yaml")
    else:
        _, seconds = run(folder, pythons[1], "-m", "llamafactory.cli", "train", "job.yaml")
    rows = datasets.load_from_disk(next((folder / "tokens").rglob("state.json")).parent)
    state = json.loads(next((folder / "theirs").rglob("trainer_state.json")).read_text())
    steps = [line for line in state["log_history"] if "loss" in line]
    return [(row["input_ids"], row["labels"]) for row in rows], steps, seconds


def ours(folder):
    isotrain = (sys.executable, "-m", "isotrain")
    (folder / "recipe.yaml").write_text(run(folder, *isotrain, "import", "job.yaml")[0])
    _, seconds = run(folder, *isotrain, "train", "recipe=recipe.yaml", "run.dir=ours")
    printed, _ = run(folder, *isotrain, "data", "recipe=recipe.yaml", "--json")
    rows = [(row["input_ids"], row["labels"]) for row in map(json.loads, printed.splitlines())]
    steps = map(json.loads, (folder / "ours/metrics.jsonl").read_text().splitlines())
    return rows, list(steps), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs=2)
    parser.add_argument("data", nargs=2, type=Path)
    parser.add_argument("--only", default="", help="a part of the jobs' names")
    flags = parser.parse_args()
    alpaca, chats = (json.loads(path.read_bytes()) for path in flags.data)
    said = ({turn["from"] for turn in chat["conversations"]} for chat in chats)
    chats = [
        {"conversations": chat["conversations"]}
        for chat, speakers in zip(chats, said, strict=True)
        if speakers == {"human", "gpt"}
    ]
    with tempfile.TemporaryDirectory() as scratch:
        tiny_model(Path(scratch))
        for number, (name, records, job) in enumerate(jobs(Path(scratch), alpaca, chats)):
            if flags.only not in name:
                continue
            (folder := Path(scratch) / str(number)).mkdir()
            (folder / "rows.json").write_text(json.dumps(records[:200]))
            (folder / "dataset_info.json").write_text('{"rows": {"file_name": "rows.json"}}')
            (folder / "job.yaml").write_text(yaml.safe_dump(job))
            rows, steps, seconds = theirs(folder, job, flags.pythons)
            own_rows, own_steps, own_seconds = ours(folder)
            print(name)
            equal = sum(a == b for a, b in zip(rows, own_rows, strict=False))
            print(
                f"  rows: {len(rows)} theirs, {len(own_rows)} ours, {equal} equal in ids and labels"
            )
            for key in ("loss", "grad_norm"):
                pairs = [(a[key], b[key]) for a, b in zip(steps, own_steps, strict=True)]
                print(f"  {key}: " + " ".join(f"{a:.5f}/{b:.5f}" for a, b in pairs))
                print(f"  largest difference: {max(abs(a - b) for a, b in pairs):.1e}")
            print(f"  whole command: {seconds:.1f} s theirs, {own_seconds:.1f} s ours", flush=True)


if __name__ == "__main__":
    main()
