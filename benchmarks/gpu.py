"""Isotrain on one GPU, beside Trainer with Liger, and int8 beside bf16. It writes one table.

    python benchmarks/gpu.py [--out TABLE.md] [--tiny]

It needs no network, 20 GB of disk and a GPU of 80 GB, and gives up on what is not done after
eight minutes. Without a GPU, or with --tiny, it runs the same jobs on a toy model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

HERE = Path(__file__).resolve().parent
ISOTRAIN = [sys.executable, "-m", "isotrain"]
SECONDS, STEPS, WARM_UP = 470, 7, 2
CUDA = torch.cuda.is_available()

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
TOY = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}
# Tokens in the chats of LLaMA-Factory's Alpaca sample, by SmolLM2's template, at these quantiles.
QUANTILES = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1]
PROMPTS = [34, 38, 40, 41, 43, 45, 48, 51, 56, 64, 74, 117, 200]
REPLIES = [2, 12, 20, 34, 65, 107, 161, 218, 291, 363, 402, 510, 595]


def write_chats(path, vocabulary, shorter=1):
    """Random ids, in prompts and replies of the Alpaca sample's lengths."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(1000):
            prompt, reply = (
                1 + int(np.interp(rng.random(), QUANTILES, sizes)) // shorter
                for sizes in (PROMPTS, REPLIES)
            )
            ids = rng.integers(3, vocabulary, prompt + reply).tolist()
            row = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
            print(json.dumps(row), file=file)


class Bench:
    def __init__(self, folder, tiny):
        self.folder, self.tiny = folder, tiny
        self.length = 256 if tiny else 4096
        self.deadline = time.monotonic() + SECONDS
        self.processes = []

    def start(self, name, command):
        with (self.folder / f"{name}.out").open("w") as out, self.log(name).open("w") as log:
            environment = os.environ | {"HF_HUB_OFFLINE": "1"}
            self.processes.append(
                subprocess.Popen(command, stdout=out, stderr=log, env=environment)
            )
        return self.processes[-1]

    def log(self, name):
        return self.folder / f"{name}.log"

    def wait_for(self, name, process, path=None):
        """Whether the file appeared, or without one, whether the process ended well."""
        while process.poll() is None and not (path and path.exists()):
            if time.monotonic() > self.deadline:
                print(f"{name} ran out of time.", file=sys.stderr)
                return False
            time.sleep(0.2)
        if not (well := path.exists() if path else process.returncode == 0):
            print(f"{name} failed:\n{self.log(name).read_text()[-3000:]}", file=sys.stderr)
        return well

    def output(self, name, process):
        return (self.folder / f"{name}.out").read_text() if self.wait_for(name, process) else ""

    def write_model(self, name, sizes):
        config = LlamaConfig(**sizes, max_position_embeddings=8192, pad_token_id=0)
        torch.manual_seed(0)
        with torch.device("cuda" if CUDA else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.folder / name)
        del model
        torch.cuda.empty_cache()

    def job(self, model, packed, *more):
        words = ["recipe=llama3-8b-lora", f"model.name={self.folder / model}", "data.eval=null"]
        words += [f"data.train={self.folder / 'chats.jsonl'}", f"data.seq_len={self.length}"]
        words += [f"data.pack={packed}", f"train.global_batch={4 if packed else 64}"]
        words += [f"train.micro_tokens={self.length}", f"train.steps={STEPS + 1}"]
        return [*words, f"train.precision={'bf16' if CUDA else 'fp32'}", *more]

    def train(self, jobs):
        """They start together, since starting takes longest, and then train one at a time."""
        folders = {name: self.folder / f"run-{name}" for name in jobs}
        gate = [f"plugins.gate.file={HERE / 'gpu_gate.py'}", f"plugins.gate.steps={STEPS}"]
        started = {
            name: self.start(name, [*ISOTRAIN, "train", *words, *gate, f"run.dir={folders[name]}"])
            for name, words in jobs.items()
        }
        ready = [
            name for name in jobs if self.wait_for(name, started[name], folders[name] / "ready")
        ]
        results = {}
        for name in ready:
            (folders[name] / "go").touch()
            if self.wait_for(name, started[name], folders[name] / "result.json"):
                results[name] = json.loads((folders[name] / "result.json").read_text())
            started[name].kill()  # its checkpoint and export are not timed, and would take minutes
        self.stop()
        return results

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.wait()


def measure(bench):
    sizes = TOY if bench.tiny else LLAMA_8B
    bench.write_model("whole", sizes)
    # Few enough layers to train all their weights, with the output layer's share of the whole.
    bench.write_model(
        "part", sizes | {"num_hidden_layers": 4, "vocab_size": sizes["vocab_size"] // 8}
    )
    write_chats(bench.folder / "chats.jsonl", sizes["vocab_size"] // 8, 8 if bench.tiny else 1)
    jobs = {"packed": bench.job("whole", True), "chats": bench.job("whole", False)}
    plan = bench.start("plan", [*ISOTRAIN, "plan", "--json", "--top=0", *jobs["packed"]])
    rows = {
        name: bench.start(f"{name}-rows", [*ISOTRAIN, "data", "--json", *jobs[name]])
        for name in jobs
    }
    if not all(bench.wait_for(f"{name}-rows", process) for name, process in rows.items()):
        sys.exit(1)
    planned = json.loads(bench.output("plan", plan) or "{}")
    results = bench.train(jobs) | {"plan": planned}
    peer = bench.start("peer", [sys.executable, HERE / "gpu_peer.py", bench.folder])
    bench.wait_for("peer", peer)
    bench.stop()
    results |= {
        path.stem: json.loads(path.read_text()) for path in bench.folder.glob("peer-*.json")
    }
    int8, full = "plugins.int8.enabled=true", "plugins.lora.enabled=false"
    variants = {
        "lora": [],
        "frozen": [int8],
        "frozen-twice": [int8, "plugins.int8.transposed_copy=true"],
        "full": [full],
        "trained": [full, int8, "plugins.int8.mode=train"],
    }
    return results | bench.train(
        {name: bench.job("part", True, *more) for name, more in variants.items()}
    )


def speed(result):
    steps = result["steps"][WARM_UP:]
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def table(results):
    def versus(title, ours, theirs, target):
        if ours not in results or theirs not in results:
            return f"| {title} | not measured | | | | | {target} |"
        one, other = results[ours], results[theirs]
        loss = abs(one["steps"][0]["loss"] - other["steps"][0]["loss"])
        speeds = f"{speed(one):,.0f} | {speed(other):,.0f} | {speed(one) / speed(other):.2f}"
        return f"| {title} | {speeds} | {one['peak'] / other['peak']:.2f} | {loss:.0e} | {target} |"

    lines = [
        "| job | tokens/s | the other's | speed | memory | first loss, apart | H100 target |",
        "|---|---|---|---|---|---|---|",
        versus("LoRA, packed rows, beside Trainer", "packed", "peer-packed", "14,000, and 1.15"),
        versus("LoRA, chats, beside Trainer", "chats", "peer-chats", "1.5, in 0.8 of the memory"),
        versus("4 layers: frozen int8 beside float", "frozen", "lora", "1.2"),
        versus("the same with `transposed_copy`", "frozen-twice", "lora", "1.2"),
        versus("4 layers: trained int8 beside float", "trained", "full", "1.2"),
    ]
    # On the CPU a peak is that of the whole process, which a plan does not predict.
    comparable = CUDA and results["plan"] and "packed" in results
    ratio = (
        f"{results['plan']['peak_bytes'] / results['packed']['peak']:.2f}"
        if comparable
        else "not measured"
    )
    lines += [f"| `plan` beside the packed run's peak | | | | {ratio} | | 0.9 to 1.1 |", ""]
    notes = [
        f"{name}: {result['settings']}." for name, result in results.items() if "settings" in result
    ]
    device = torch.cuda.get_device_name() if CUDA else "the CPU"
    return "\n".join([*lines, f"On {device}, with torch {torch.__version__}.", *notes])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the table here")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        bench = Bench(Path(folder), arguments.tiny or not CUDA)
        try:
            results = measure(bench)
        finally:
            bench.stop()
    print(text := table(results))
    if arguments.out:
        arguments.out.write_text(text + "\n")
    sys.exit(len(results) < 10)


if __name__ == "__main__":
    main()
