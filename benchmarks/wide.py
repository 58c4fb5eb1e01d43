"""Times each task and command beside what a user would run in its place. The worst comes first.

    python benchmarks/wide.py alpaca_en_demo.json [JOB ...] [--sizes small large] [--skip 0]

The file is LLaMA-Factory's sample. Every side is a whole command in a process of its own, in fp32,
with an empty data cache, and a training saves its model. `small` is one step or one prompt, so it
gives the time to the first result. A ratio is the best peer's time over Isotrain's.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from pictures import draw

BERT, GPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
SMOL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256


@dataclass(frozen=True)
class Job:
    model: str
    records: str  # the kind that `record` makes
    batch: int
    steps: int  # of the large input
    words: str = ""
    command: str = "train"
    peers: tuple[str, ...] = ("default",)


JOBS = {
    "classify": Job(BERT, "labelled", 16, 16, "recipe=classify", peers=("default", "grouped")),
    "embed": Job(
        "sentence-transformers/all-MiniLM-L6-v2", "pair", 128, 3, "recipe=embed", peers=("8", "32")
    ),
    "tag": Job(BERT, "tagged", 16, 16, "recipe=tag"),
    "masked": Job(BERT, "text", 16, 4, "recipe=masked"),
    "gpt2": Job(GPT2, "completion", 8, 6),
    "t5": Job("google-t5/t5-small", "completion", 8, 6),
    "mixture": Job("mixture", "completion", 8, 8),
    "images": Job("HuggingFaceTB/SmolVLM-256M-Instruct", "picture", 2, 3, "recipe=smolvlm-lora"),
    "dpo": Job(SMOL, "preference", 4, 2, "recipe=dpo"),
    "reward": Job(SMOL, "preference", 4, 3, "recipe=reward"),
    "eval": Job(GPT2, "completion", 8, 16, command="eval"),
    "generate": Job(GPT2, "prompt", 1, 32, command="generate"),
    "data": Job(GPT2, "completion", 8, 4000, command="data"),
}


def record(kind, source, other, folder):
    prompt, reply = f"{source['instruction']} {source['input']}".strip(), source["output"]
    if kind == "picture":
        path = folder / f"{len(list(folder.glob('*.png')))}.png"
        turns = {"user": "What is this?", "assistant": draw(path, random.Random(prompt))}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return {"messages": messages, "images": [str(path)]}
    words = re.findall(r"\w+|\S", prompt)
    return {
        "labelled": {"text": reply, "label": len(prompt) % 2},
        "pair": {"anchor": prompt, "positive": reply},
        "tagged": {"tokens": words, "tags": ["B-X" if word.istitle() else "O" for word in words]},
        "text": {"text": reply[:900]},
        "completion": {"prompt": prompt[:300], "completion": f" {reply}"},
        "preference": {
            "prompt": prompt[:300],
            "chosen": reply[:500],
            "rejected": other["output"][:500],
        },
        "prompt": {"prompt": prompt},
    }[kind]


def overrides(job, model, data, steps, folder):
    common = [f"model.name={model}", f"data.seq_len={LENGTH}"]
    if job.command == "eval":
        return [model, f"data.eval={data}", f"data.seq_len={LENGTH}"]
    if job.command == "generate":
        return [model, "--file", str(data), "--max-tokens", "32"]
    if job.command == "data":
        return [*common, f"data.train={data}"]
    training = f"data.eval=null train.steps={steps} train.global_batch={job.batch} run.dir={folder}"
    return [*job.words.split(), *common, f"data.train={data}", *training.split()]


def timed(words, folder):
    """The whole time, and that of the steps alone where there are any."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=Path(__file__).parent,
        env=os.environ | {"ISOTRAIN_CACHE": f"{folder}-cache"},
        capture_output=True,
        text=True,
    )
    seconds, log = time.perf_counter() - started, folder / "metrics.jsonl"
    if done.returncode:
        sys.exit(f"{words}\n{done.stderr[-3000:]}")
    lines = log.read_text().splitlines() if log.exists() else []
    return seconds, sum(json.loads(line)["step_seconds"] for line in lines)


def measure(name, size, sources, options, scratch):
    job, folder = JOBS[name], Path(tempfile.mkdtemp(dir=scratch))
    steps, data, model = job.steps if size == "large" else 1, folder / "data.jsonl", job.model
    pairs = ((sources[n % len(sources)], sources[-1 - n % 99]) for n in range(steps * job.batch))
    data.write_text("".join(json.dumps(record(job.records, *p, folder)) + "\n" for p in pairs))
    if model == "mixture" and not (model := scratch / "mixture").exists():
        timed(["wide_peers.py", "save_mixture", model], folder)
    peers = {}
    for peer in job.peers if size == "large" else job.peers[-1:]:
        given = name, model, data, steps, job.batch, peer, folder / peer
        peers[peer] = timed(["wide_peers.py", *given], folder / peer)
    for side in options.sides if job.command == "train" else ["shell"]:
        words = overrides(job, str(model), data, steps, folder / side)
        call = ["-m", "isotrain", job.command, *words]
        if side == "python":
            call = ["-c", f"import isotrain; isotrain.train({words!r})"]
        whole, of_steps = timed(call, folder / side)
        ratio = min(seconds for seconds, _ in peers.values()) / whole
        by_peer = [
            f"{seconds / of_steps:.2f} ({peer})" for peer, (_, seconds) in peers.items() if of_steps
        ]
        yield (
            ratio,
            f"| {name} | {size} | {side} | {whole:.1f} | {ratio:.2f} | {', '.join(by_peer)} |",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--sides", nargs="+", default=["shell", "python"])
    parser.add_argument("--skip", type=int, default=0, help="leave out the file's first records")
    options, rows = parser.parse_args(), []
    sources = json.loads(options.file.read_text())[options.skip :]
    for name in options.jobs:
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as scratch:
                for row in measure(name, size, sources, options, Path(scratch)):
                    print(row[1], file=sys.stderr, flush=True)
                    rows.append(row)
    print(
        "| job | input | from | seconds | ratio | ratio of the steps alone |\n" + "|---" * 6 + "|"
    )
    print(*(line for _, line in sorted(rows)), sep="\n")


if __name__ == "__main__":
    main()
