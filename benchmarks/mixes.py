"""Random mixes of task, model, plugin, optimizer and layout, each put through the commands.

    python benchmarks/mixes.py 0-199 --jobs 2                 # a seed gives the same mix every time
    python tests/soft_cuda python benchmarks/mixes.py 200-209

A mix goes through `verify`, `plan`, a run, a resume of that run on another layout, `eval` and
`export`. It passes if they all agree, and may be refused with a cause. An exact mix prints its
digest, so that two versions of Isotrain can be compared.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

STEPS, RESUMED_AT = 4, 2

_DECODER = "hidden_size=32 intermediate_size=64 num_hidden_layers=2 num_attention_heads=4"
_GROUPED = f"{_DECODER} num_key_value_heads=2 head_dim=8"
DECODERS = {
    "llama": _GROUPED,
    "qwen3": f"{_GROUPED} tie_word_embeddings=true",
    "mistral": f"{_GROUPED} sliding_window=6",
    "gemma2": f"{_GROUPED} sliding_window=6",
    "mixtral": f"{_GROUPED} num_local_experts=4",
    "gpt_neox": _DECODER,
    "gpt2": "n_embd=32 n_layer=2 n_head=4",
}
OTHER_MODELS = {"t5": "d_model=32 d_ff=64 d_kv=8 num_layers=2 num_heads=4", "bert": _DECODER}

# Each task's kind of record, and the models that it takes.
TASKS = {
    "causal": ("completions", list(DECODERS)),
    "distill": ("completions", list(DECODERS)),
    "seq2seq": ("completions", ["t5"]),
    "span_corruption": ("texts", ["t5"]),
    "dpo": ("pairs", list(DECODERS)),
    "orpo": ("pairs", list(DECODERS)),
    "simpo": ("pairs", list(DECODERS)),
    "kto": ("verdicts", list(DECODERS)),
    "reward": ("pairs", ["llama", "bert"]),
    "classify": ("labels", ["llama", "gpt2", "bert"]),
    "grpo": ("prompts", list(DECODERS)),
    "embed": ("queries", ["llama", "bert"]),
    "masked": ("texts", ["bert"]),
    "tag": ("tags", ["llama", "bert"]),
}
OPTIMIZERS = ["adamw", "sgd optimizer.momentum=0.9", "adamw_8bit", "muon"]
LORA = "plugins.lora.enabled=true plugins.lora.rank=4"
ADAPTERS = [
    LORA,
    f"{LORA} plugins.lora.dropout=0.1",
    f"{LORA} plugins.int8.enabled=true",
    f"{LORA} plugins.nf4.enabled=true",
    "model.freeze=[*norm*]",
]
GRPO_OPTIONS = [
    "task.loss_type=dapo",
    "task.loss_type=grpo task.beta=0.1",
    "task.loss_type=dr_grpo task.num_iterations=2",
    "task.importance_sampling_level=sequence task.num_iterations=3",
]
REWARDS = """def odd_tokens(completion_ids):
    return [sum(token % 2 for token in ids) for ids in completion_ids]
"""
DATA_PARALLEL = ["cluster.devices=1", *(f"cluster.devices=2 parallel.zero={n}" for n in range(4))]
PIPELINE = "cluster.devices=2 parallel.pipeline=2"
SPLITS = [
    "cluster.devices=2 parallel.tensor=2",
    "cluster.devices=2 parallel.tensor=2 parallel.sequence=true",
    "cluster.devices=2 parallel.context=2",
]
SAVINGS = [
    "plugins.recompute.enabled=true",
    "plugins.unpad.enabled=false",
    "plugins.fused_layers.enabled=false",
    "plugins.deferred_reduce.enabled=false",
    "train.loss=model",
    "train.packed_attention=mask",
]


@dataclass(frozen=True)
class Mix:
    records: str
    meaning: list[str]
    first_layout: list[str]
    second_layout: list[str]

    @property
    def is_exact(self) -> bool:
        return "train.exact=true" in self.meaning

    @property
    def rounds(self) -> bool:
        """Whether its layouts agree only to a coarse rounding."""
        return any("int8" in word or "8bit" in word for word in self.meaning)


class Refused(Exception):
    """A command ended with exit status 2, and said why."""


def draw_mix(seed: int) -> Mix:
    rng = random.Random(seed)
    task = rng.choice(["causal"] * 4 + list(TASKS))
    records, models = TASKS[task]
    model = rng.choice(models)
    exact = rng.random() < 0.25
    words = [f"task={task}", *_model_words(model), f"train.global_batch={rng.choice([3, 4, 5])}"]
    words.append(f"optimizer={rng.choice(OPTIMIZERS[:2] if exact else OPTIMIZERS)}")
    words.append(f"optimizer.weight_decay={rng.choice([0, 0.1])}")
    if exact:
        words.append("train.exact=true")
    if rng.random() < 0.4:
        words.append(rng.choice(ADAPTERS))
    if task == "span_corruption":
        words.append("model.add_tokens=[<extra_id_{0..9}>]")
    if task == "grpo":
        words.append("task.reward_funcs=[rewards.py:odd_tokens] task.num_generations=3")
        words += ["task.max_completion_length=5", rng.choice(GRPO_OPTIONS)]
    if task == "masked":
        words.append("model.tokenizer=masking")
    if task == "distill":
        words.append("task.teacher=teacher")
    if task in ("causal", "distill"):
        words += [word for word in ("data.pack=true", "data.stream=true") if rng.random() < 0.3]
    if task == "causal" and model == "mixtral":
        words.append("model.config.output_router_logits=true")
    if model not in DECODERS or model == "gpt2":  # Fused attention's dropout follows no key.
        words.append("model.attention=eager")

    layouts = list(DATA_PARALLEL)
    if model in DECODERS:
        layouts.append(PIPELINE)
    if model in DECODERS and not exact:
        layouts += SPLITS[2:] if model == "gpt2" else SPLITS  # GPT-2 has no tensor plan.
    if model == "mixtral" and not exact:
        layouts.append("cluster.devices=2 parallel.expert=2")
    chosen = []
    for layout in rng.sample(layouts, 2):
        # An exact run keeps its bits only under the same kernels.
        saving = rng.choice(SAVINGS[:2] if exact else SAVINGS)
        if exact and records in ("pairs", "queries") and "unpad" in saving:
            saving = ""
        chosen.append(f"{layout} {saving} train.micro_batch={rng.choice([1, 2, 3])}".split())
    return Mix(records, " ".join(words).split(), *chosen)


def _model_words(model: str) -> list[str]:
    sizes = f"model_type={model} {(DECODERS | OTHER_MODELS)[model]}".split()
    return [f"model.config.{size}" for size in sizes]


def _record(kind: str, number: int) -> dict[str, object]:
    prompt = f"After {7**number % 1009}:"
    reply = f" {number}" * (1 + number % 4)
    return {
        "completions": {"prompt": prompt, "completion": reply},
        "texts": {"text": f"{prompt}{reply} " * 3},
        "pairs": {"prompt": prompt, "chosen": reply, "rejected": " no" * (1 + number % 2)},
        "verdicts": {"prompt": prompt, "completion": reply, "label": number % 3 > 0},
        "prompts": {"prompt": prompt},
        "queries": {"anchor": prompt, "positive": reply, "negative": ["no"] * (number % 2)},
        "tags": {"tokens": prompt.split(), "tags": ["O", "B-" + "ABC"[number % 3]]},
        "labels": {"text": prompt + reply, "label": "abc"[number % 3]},
    }[kind]


def write_inputs(mix: Mix) -> None:
    for name, numbers in {"train": range(14), "eval": range(14, 19)}.items():
        lines = [json.dumps(_record(mix.records, number)) for number in numbers]
        Path(f"{name}.jsonl").write_text("\n".join(lines))
    recipe = {
        "model": {"pretrained": False, "tokenizer": "bytes"},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "seq_len": 48},
        "train": {"steps": STEPS, "precision": "fp32"},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every": RESUMED_AT},
        "cluster": {"threads": 1},
        "run": {"tensorboard": False},
    }
    Path("mix.yaml").write_text(json.dumps(recipe))
    Path("rewards.py").write_text(REWARDS)
    if "model.tokenizer=masking" in mix.meaning:
        from isotrain.model.tokenizer import byte_tokenizer

        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"mask_token": "<|mask|>"})
        tokenizer.save_pretrained("masking")
    if "task.teacher=teacher" in mix.meaning:
        isotrain("train", "recipe=mix.yaml", *_model_words("llama"), "run.dir=taught")
        shutil.move("taught/model", "teacher")


def isotrain(*words: str) -> str:
    """Run a command in this process, which keeps its warm workers, and return its stdout."""
    from isotrain.cli.main import main

    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = main(list(words))
    said = errors.getvalue().strip()
    if status == 2 and said and "Traceback" not in said:
        raise Refused(said.splitlines()[-1])
    assert status == 0, f"isotrain {' '.join(words)} ended with {status}:\n{out.getvalue()}\n{said}"
    return out.getvalue()


def metrics_of(run: str) -> list[dict]:
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def try_mix(mix: Mix) -> str:
    """Returns a remark on a mix that passes. Only `verify` and the resume may refuse."""
    write_inputs(mix)
    meaning = ["recipe=mix.yaml", *mix.meaning]
    try:
        isotrain("verify", *meaning, *mix.first_layout, "--steps", "2")
    except Refused as cause:
        return f"refused: {cause}"
    plan = json.loads(isotrain("plan", *meaning, *mix.first_layout, "--top", "0", "--json"))
    assert plan["fits"], "the plan finds no room for a tiny model"
    isotrain("train", *meaning, *mix.first_layout, "run.dir=whole")
    whole = metrics_of("whole")

    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("model", f"step-*{STEPS}"))
    remark = "passed"
    try:
        isotrain("train", *meaning, *mix.second_layout, "run.dir=resumed")
    except Refused as cause:
        remark = f"passed on one device, as the second layout is refused: {cause}"
        isotrain("train", *meaning, "run.dir=resumed")
    resumed = metrics_of("resumed")
    loss_limit, norm_limit = (2e-2, 5e-2) if mix.rounds else (1e-4, 1e-3)
    for before, after in zip(whole, resumed, strict=True):
        assert _is_near(before["loss"], after["loss"], loss_limit), (before, after)
        assert math.isclose(before["grad_norm"], after["grad_norm"], rel_tol=norm_limit), after
        assert before.get("digest") == after.get("digest"), (before, after)

    evaluated = json.loads(isotrain("eval", "resumed", "--json"))
    assert _is_near(evaluated["eval_loss"], resumed[-1]["eval_loss"], loss_limit), evaluated
    isotrain("export", "resumed", "exported")
    weights = [Path(one, "model.safetensors").read_bytes() for one in ("exported", "resumed/model")]
    assert weights[0] == weights[1], "the export is not the run's model"
    return f"{remark}, with the digest {whole[-1]['digest']}" if mix.is_exact else remark


def _is_near(loss: float, other: float, limit: float) -> bool:
    """As in `verify`, the limit is absolute up to a loss of 10, and in proportion above."""
    return abs(loss - other) <= limit * max(1, abs(other) / 10)


def run_seeds(seeds: list[int]) -> int:
    failures = 0
    for seed in seeds:
        mix = draw_mix(seed)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                print(f"{seed}: {try_mix(mix)}", flush=True)
            except Exception:
                failures += 1
                device = "python tests/soft_cuda " if "SOFT_CUDA_LIBRARY" in os.environ else ""
                repeat = f"{device}python benchmarks/mixes.py {seed}"
                print(
                    f"{seed}: FAILED. {mix}\n{traceback.format_exc()}Repeat it: {repeat}",
                    flush=True,
                )
    return int(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", help="numbers, or ranges such as 0-199")
    parser.add_argument("--jobs", type=int, default=1, help="mixes to run at once")
    options = parser.parse_args()
    ranges = [text.split("-") for text in options.seeds]
    seeds = [seed for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)]
    jobs = min(options.jobs, len(seeds))
    if jobs == 1:
        return run_seeds(seeds)
    commands = [[sys.executable, __file__, *map(str, seeds[job::jobs])] for job in range(jobs)]
    processes = list(map(subprocess.Popen, commands))
    return max(process.wait() for process in processes)


if __name__ == "__main__":
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Idle threads would spin on the cores.
    sys.exit(main())
