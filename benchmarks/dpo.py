"""DPO on SmolLM2-135M-Instruct, beside TRL's DPOTrainer, with the reference's pass included.

    python benchmarks/dpo.py dpo_en_demo.json [key=value ...] [--rounds 2]

The file is LLaMA-Factory's sample. TRL's settings are searched in the first round. Each side is
timed from when its weights are loaded to the end of its last step. Exits 1 if the losses differ.
"""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from isotrain import hookimpl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH, RATE = 3, 4, 256, 1e-5
TOLERANCE = 1e-3  # of a loss
ALLOWS_FAST_PATHS = True  # This file is also the plugin that times Isotrain's rank.


@hookimpl
def weights_loaded(run):
    run.state("clock").update(started=time.perf_counter(), losses=[])


@hookimpl
def step_finished(metrics, run):
    clock = run.state("clock")
    clock["losses"].append(metrics["loss"])
    record(run.dir.parent, clock["started"], clock["losses"])


def record(folder, started, losses):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    result = {"seconds": time.perf_counter() - started, "peak": peak, "losses": losses}
    (folder / "result.json").write_text(json.dumps(result))


def read_pairs(path):
    """The first pairs of one turn that fit whole. They are text, so both sides get equal tokens."""
    from transformers import AutoTokenizer

    tokenizer, pairs = AutoTokenizer.from_pretrained(MODEL), []
    for row in json.loads(path.read_text()):
        prompt = row["conversations"][0]["value"].strip() + "\n"
        sides = {side: row[side]["value"].strip() for side in ("chosen", "rejected")}
        longest = max(len(tokenizer(prompt + side).input_ids) for side in sides.values())
        if len(row["conversations"]) == 1 and longest < LENGTH:
            pairs.append({"prompt": prompt, **sides})
    return pairs[: STEPS * BATCH]


def train_with_trl(folder, micro_batch, precompute):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(
        output_dir=folder / "trl",
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        precompute_ref_log_probs=precompute,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    pairs = Dataset.from_list(json.loads((folder / "pairs.json").read_text()))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    reference = None if precompute else AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    started = time.perf_counter()
    trainer = DPOTrainer(
        model, reference, settings, train_dataset=pairs, processing_class=tokenizer
    )
    trainer.train()
    record(folder, started, [line["loss"] for line in trainer.state.log_history[:STEPS]])


def measure(pairs, trl=None, overrides=()):
    """Isotrain, or TRL with this micro-batch and `precompute_ref_log_probs`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pairs.json").write_text(json.dumps(pairs))
        if trl:
            call = f"import dpo; dpo.train_with_trl(dpo.Path({folder!r}), *{trl})"
            command = [sys.executable, "-c", call]
        else:
            words = f"task=dpo model.name={MODEL} data.train={folder}/pairs.json data.eval=null"
            words += f" data.shuffle=false data.seq_len={LENGTH} train.steps={STEPS}"
            words += f" train.global_batch={BATCH} train.micro_batch=1 train.precision=fp32"
            words += f" optimizer.lr={RATE} schedule=constant run.dir={folder}/run"
            command = [sys.executable, "-m", "isotrain", "train", *words.split(), *overrides]
            command.append(f"plugins.clock.file={Path(__file__).resolve()}")
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(Path(folder, "result.json").read_text())
    name = f"TRL at micro-batch {trl[0]}, precomputed {trl[1]}" if trl else "Isotrain"
    losses = " ".join(f"{loss:.5f}" for loss in result["losses"])
    print(f"{name}: {result['seconds']:.1f} s, {result['peak']:,.0f} MiB, {losses}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*", help="for Isotrain")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    pairs = read_pairs(arguments.file)
    tried = {one: measure(pairs, one) for one in itertools.product((1, 2), (True, False))}
    fastest = min(tried, key=lambda one: tried[one]["seconds"])
    isotrain = partial(measure, pairs, overrides=arguments.overrides)
    rounds = [(isotrain(), tried[fastest])]
    rounds += [(isotrain(), measure(pairs, fastest)) for _ in range(arguments.rounds - 1)]
    speed = statistics.median(theirs["seconds"] / ours["seconds"] for ours, theirs in rounds)
    peak, leanest = max(ours["peak"] for ours, _ in rounds), min(t["peak"] for t in tried.values())
    losses = zip(*(side["losses"] for side in rounds[0]), strict=True)
    apart = max(abs(ours - theirs) for ours, theirs in losses)
    print(
        f"{speed:.2f} times TRL's best speed, in {peak / tried[fastest]['peak']:.2f} of its memory"
    )
    print(f"there, and {peak / leanest:.2f} of its least.")
    print(f"The losses are within {apart:.0e}.")
    sys.exit(apart > TOLERANCE)


if __name__ == "__main__":
    main()
