"""GRPO on SmolLM2-135M-Instruct beside TRL's GRPOTrainer, in completion tokens a second.

    python benchmarks/grpo.py long|short [key=value ...] [--micro-batches 4 8]

`long` has prompts of about 300 tokens and replies of up to 16. `short` has short questions and
replies of up to 96. Each side is timed from when its weights are loaded to the end of its last
step. The reward is random, so every completion is trained on. TRL is tried at each micro-batch.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from isotrain import hookimpl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS, SAMPLES, RATE = 2, 2, 8, 1e-6
LIMITS = {"long": 16, "short": 96}
ALLOWS_FAST_PATHS = True  # This file is also the plugin that times Isotrain's rank.


@hookimpl
def weights_loaded(run):
    run.state("clock").update(started=time.perf_counter(), tokens=0)


@hookimpl
def step_finished(metrics, run):
    clock = run.state("clock")
    clock["tokens"] += metrics["completion_length"] * PROMPTS * SAMPLES
    record(run.dir.parent, clock["started"], clock["tokens"])


def record(folder, started, tokens):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    result = {"speed": tokens / (time.perf_counter() - started), "peak": peak}
    (folder / "result.json").write_text(json.dumps(result))


def luck(completions, **kwargs):
    return [random.random() for _ in completions]


def prompts_for(kind):
    names = random.Random(0).sample([n for n in topics if len(topics[n]) > 3000], STEPS * PROMPTS)
    if kind == "long":
        texts = [
            f"{' '.join(topics[name].split())[:1150]}\n\nWhat is this about?" for name in names
        ]
    else:
        texts = [f"In one sentence, what does '{name}' mean in Python?" for name in names]
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def train_with_trl(folder, limit, micro_batch):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        output_dir=folder / "trl",
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=limit,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_list(json.loads((folder / "prompts.json").read_text()))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    trainer = GRPOTrainer(model, luck, settings, prompts, processing_class=tokenizer)
    started = time.perf_counter()
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history[:STEPS]]
    record(folder, started, sum(lengths) * PROMPTS * SAMPLES)


def measure(kind, micro_batch=None, overrides=()):
    """TRL with this micro-batch, or else Isotrain."""
    here = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.json").write_text(json.dumps(prompts_for(kind)))
        if micro_batch:
            arguments = f"grpo.Path({folder!r}), {LIMITS[kind]}, {micro_batch}"
            command = [sys.executable, "-c", f"import grpo; grpo.train_with_trl({arguments})"]
        else:
            words = f"task=grpo model.name={MODEL} data.train={folder}/prompts.json data.eval=null"
            words += f" data.seq_len=512 train.steps={STEPS} train.global_batch={PROMPTS}"
            words += f" task.num_generations={SAMPLES} task.max_completion_length={LIMITS[kind]}"
            words += f" optimizer.lr={RATE} train.precision=fp32 run.dir={folder}/run"
            command = [sys.executable, "-m", "isotrain", "train", *words.split(), *overrides]
            command += [f"plugins.clock.file={here}", f"task.reward_funcs=[{here}:luck]"]
        done = subprocess.run(command, cwd=here.parent, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(Path(folder, "result.json").read_text())
    name = f"TRL at micro-batch {micro_batch}" if micro_batch else "Isotrain"
    print(f"{name}: {result['speed']:.1f} tokens/s, {result['peak']:,.0f} MiB", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=LIMITS)
    parser.add_argument("overrides", nargs="*", help="for Isotrain")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8], help="TRL's")
    arguments = parser.parse_args()
    ours = measure(arguments.kind, overrides=arguments.overrides)
    tried = [measure(arguments.kind, size) for size in arguments.micro_batches]
    best = max(tried, key=lambda result: result["speed"])
    speed, memory = ours["speed"] / best["speed"], ours["peak"] / best["peak"]
    print(f"{speed:.2f} times TRL's best speed, in {memory:.2f} of its memory there.")


if __name__ == "__main__":
    main()
