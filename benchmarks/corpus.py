"""How soon a streamed run starts, and how fast shards are prepared.

    python benchmarks/corpus.py first-step tinyshakespeare.txt [--gigabytes 1 10]
    python benchmarks/corpus.py rate tinyshakespeare.txt [--rounds 3]

The shards are JSON Lines, whose documents are runs of 20 to 200 of the text's lines. Every
measurement starts with an empty cache, and uses SmolLM2's tokenizer.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from data_scaling import prepare_afresh

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
JOB = f"recipe=tiny model.tokenizer={TOKENIZER} data.eval=null data.pack=true data.seq_len=1024"


def write_shards(folder, text, shards, megabytes):
    lines, draw = text.read_text("utf-8").splitlines(keepends=True), random.Random(0)
    starts = (draw.randrange(len(lines) - 200) for _ in range(20_000))
    documents = ("".join(lines[start : start + draw.randint(20, 200)]) for start in starts)
    records = [json.dumps({"text": document}).encode() + b"\n" for document in documents]
    folder.mkdir()
    for shard in range(shards):
        with (folder / f"{shard}.jsonl").open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.writelines(draw.choices(records, k=100))
    return folder


def memory_of(process):
    """Of all the command's processes. A page that several share counts once."""
    total = 0
    for one in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += one.memory_full_info().pss
    return total


def first_step(text, gigabytes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = write_shards(folder / "corpus", text, round(gigabytes * 10), 100)
        os.sync()
        words = f"{JOB} data.stream=true train.steps=20 train.global_batch=2 run.sample=null"
        command = [sys.executable, "-m", "isotrain", "train", *words.split()]
        command += [f"data.train={corpus}", f"run.dir={folder / 'run'}"]
        metrics, started, seconds, peak = folder / "run/metrics.jsonl", time.monotonic(), None, 0
        environment = os.environ | {"ISOTRAIN_CACHE": str(folder / "cache")}
        process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            if seconds is None and metrics.exists() and metrics.stat().st_size:
                seconds = time.monotonic() - started
            time.sleep(0.25)
        if process.returncode:
            sys.exit(process.returncode)
    print(f"{gigabytes:g} GB: the first step after {seconds:.1f} s, in {peak / 2**20:,.0f} MiB")


def rate(text, rounds):
    from transformers import AutoTokenizer

    tokenizer, ratios = (
        AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer,
        defaultdict(list),
    )
    with tempfile.TemporaryDirectory() as name:
        corpus = write_shards(Path(name) / "corpus", text, 8, 8)
        lines = [line for shard in corpus.iterdir() for line in shard.read_bytes().splitlines()]
        texts, size = [json.loads(line)["text"] for line in lines], sum(map(len, lines)) / 1e6
        for number in range(rounds):
            os.environ["ISOTRAIN_CACHE"] = f"{name}/cache-{number}"
            ours = prepare_afresh([*JOB.split(), f"data.train={corpus}"])["seconds"]
            for encode in (tokenizer.encode_batch, tokenizer.encode_batch_fast):
                started = time.perf_counter()
                for start in range(0, len(texts), 1000):
                    encode(texts[start : start + 1000], add_special_tokens=False)
                bare = time.perf_counter() - started
                ratios[encode.__name__].append(bare / ours)
                print(f"{size / ours:.2f} MB/s, and {encode.__name__} {size / bare:.2f}")
    for name, own in ratios.items():
        print(f"The median ratio to {name} is {statistics.median(own):.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["first-step", "rate"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.what == "rate":
        rate(flags.text, flags.rounds)
    for amount in flags.gigabytes if flags.what == "first-step" else ():
        first_step(flags.text, amount)
