"""Isotrain beside Trainer on DeepSpeed and a bare PyTorch loop, on the same job.

    python benchmarks/speed.py pretrain TEXT.txt
    python benchmarks/speed.py chat|lora ALPACA.json

All three get the same weights, token ids, global batch, precision and cores, and take turns. In the
first round each tries ever larger micro-batches, and in the others it uses its fastest. Times are
from the clock at each step's end, so they include logging; the first step counts toward start-up
alone. A ratio is taken within each round, since a machine's speed may drift.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SMALL_LLAMA = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
JOBS = {
    "pretrain": {"steps": 100, "global_batch": 12, "lr": 1e-3, "micro_batches": [3, 6, 12]},
    "chat": {"steps": 4, "global_batch": 4, "lr": 2e-5, "micro_batches": [1, 2, 4]},
    "lora": {"steps": 4, "global_batch": 4, "lr": 2e-4, "micro_batches": [1, 2, 4]},
}
CONTENDERS = ("isotrain", "trainer", "bare")
MEASURES = ("seconds", "peak", "first_step")
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
CLEARLY_SLOWER = 1.25  # than a smaller micro-batch, so that no larger one is tried
COMPARED_STEPS = 10  # rounding noise grows after that, as between two plain loops

CLOCK_PLUGIN = """
import time
from isotrain import Mark, hookimpl

MARK = Mark.NEITHER

@hookimpl
def after_step(metrics):
    metrics["time"] = time.time()
"""


@dataclass(frozen=True)
class Result:
    micro_batch: int
    losses: list[float]
    seconds: float  # from the end of the first step to the end of the last
    first_step: float
    peak: int


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, default="fp32")
    parser.add_argument("--rounds", type=int, default=3, help="medians are shown")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--global-batch", type=int)
    parser.add_argument("--micro-batches", type=int, nargs="+")
    parser.add_argument("--peak-tflops", type=float, help="a GPU's peak, if it is not a known one")
    options = parser.parse_args()
    given = {key: value for key, value in vars(options).items() if value is not None}
    job = JOBS[options.job] | {key: given[key] for key in given.keys() - {"data", "ranks"}}
    with tempfile.TemporaryDirectory() as scratch:
        job |= prepare(job, options.data, Path(scratch))
        for ranks in options.ranks:
            show(job, ranks, contest(job, ranks, Path(scratch)))


def prepare(job: dict[str, Any], data: Path, scratch: Path) -> dict[str, Any]:
    """The weights and the token ids that all three start from."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if job["job"] == "pretrain":
        model, source = str(scratch / "model"), ["recipe=shakespeare"]
        config = AutoConfig.for_model("llama", **SMALL_LLAMA)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
    else:
        model, source = CHAT_MODEL, [f"model.name={CHAT_MODEL}"]
    command = [sys.executable, "-m", "isotrain", "data", "--json", *source, f"data.train={data}"]
    lines = run(command, os.environ).splitlines()[: job["steps"] * job["global_batch"]]
    (scratch / "rows.jsonl").write_text("\n".join(lines) + "\n")
    (scratch / "clock.py").write_text(CLOCK_PLUGIN)
    lengths = [len(json.loads(line)["input_ids"]) for line in lines[job["global_batch"] :]]
    network = AutoModelForCausalLM.from_pretrained(model)
    lora = {"r": 16, "lora_alpha": 32, "target_modules": LORA_TARGETS}
    return {
        "model": model,
        "rows": str(scratch / "rows.jsonl"),
        "tokens": sum(lengths),
        "flops": model_flops(network, lengths, frozen=job["job"] == "lora"),
        "lora": lora if job["job"] == "lora" else None,
        "lora_start": lora_start(network, lora, scratch) if job["job"] == "lora" else None,
    }


def lora_start(network: Any, lora: dict[str, Any], scratch: Path) -> str:
    """The adapters as Isotrain seeds them, for the peers to start from too."""
    import torch
    from peft import LoraConfig, inject_adapter_in_model

    from isotrain import seeded_uniform

    start = {}
    for name, weight in inject_adapter_in_model(LoraConfig(**lora), network).named_parameters():
        if "lora_A" in name:
            uniform = seeded_uniform(weight.shape, 0, name.removesuffix(".default.weight"))
            start[name] = (2 * uniform - 1) * weight.shape[1] ** -0.5
        elif "lora_B" in name:
            start[name] = torch.zeros(weight.shape)
    torch.save(start, scratch / "lora.pt")
    return str(scratch / "lora.pt")


def model_flops(network: Any, lengths: list[int], frozen: bool) -> float:
    config = network.config
    weights = (
        network.num_parameters(exclude_embeddings=True) + config.vocab_size * config.hidden_size
    )
    attention = 6 * config.num_hidden_layers * config.hidden_size * sum(n * n for n in lengths)
    return (4 if frozen else 6) * weights * sum(lengths) + attention


def contest(job: dict[str, Any], ranks: int, scratch: Path) -> dict[str, list[Result]]:
    """Each contender's result in each round."""
    sizes = sorted({min(size, job["global_batch"] // ranks) for size in job["micro_batches"]})

    def attempt(name: str, size: int) -> Result:
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            result = measure(name, job | {"micro_batch": size, "out": out}, ranks)
        print(f"  {name}, micro-batch {size}: {result.seconds:.2f} s", file=sys.stderr)
        return result

    def fastest(name: str) -> Result:
        best = attempt(name, sizes[0])
        for size in sizes[1:]:
            result = attempt(name, size)
            if result.seconds > CLEARLY_SLOWER * best.seconds:
                break
            best = min(best, result, key=lambda each: each.seconds)
        return best

    results = {name: [fastest(name)] for name in CONTENDERS}
    for _ in range(job["rounds"] - 1):
        for name, rounds in results.items():
            rounds.append(attempt(name, rounds[0].micro_batch))
    return results


def measure(name: str, job: dict[str, Any], ranks: int) -> Result:
    out = Path(job["out"])
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    started = time.time()
    if name == "isotrain":
        run([sys.executable, "-m", "isotrain", "train", *overrides(job, ranks)], os.environ)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        peak = json.loads((out / "summary.json").read_text())["peak_memory_bytes"]
    else:
        (out / "job.json").write_text(json.dumps(job))
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        script = [str(Path(__file__).with_name("speed_peers.py")), name, str(out / "job.json")]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        run(
            [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *script], environment
        )
        reports = [json.loads((out / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
        steps, peak = reports[0]["steps"], max(report["peak"] for report in reports)
    first, last = steps[0]["time"], steps[-1]["time"]
    losses = [step["loss"] for step in steps]
    return Result(job["micro_batch"], losses, last - first, first - started, peak)


def overrides(job: dict[str, Any], ranks: int) -> list[str]:
    settings = {
        "model.name": job["model"],
        "data.train": job["rows"],
        "data.shuffle": "false",
        "schedule": "constant",
        "optimizer.lr": job["lr"],
        "cluster.devices": ranks,
        "parallel.zero": job["zero"],
        "run.dir": job["out"],
        "plugins.clock.file": Path(job["rows"]).with_name("clock.py"),
        **{
            f"train.{key}": job[key]
            for key in ("steps", "global_batch", "micro_batch", "precision")
        },
    }
    if lora := job["lora"]:
        settings |= {
            "plugins.lora.enabled": "true",
            "plugins.lora.rank": lora["r"],
            "plugins.lora.alpha": lora["lora_alpha"],
            "plugins.lora.targets": f"[{','.join(lora['target_modules'])}]",
        }
    return [f"{key}={value}" for key, value in settings.items()]


def show(job: dict[str, Any], ranks: int, results: dict[str, list[Result]]) -> None:
    peak_flops = gpu_peak_flops(job)
    print(f"\n{job['job']}, {ranks} rank(s), ZeRO-{job['zero']}, {job['precision']}")
    print(
        "           micro-batch  tokens/s  peak MiB  first step  loss gap",
        "  MFU" * bool(peak_flops),
    )
    reference = results["bare"][0].losses[:COMPARED_STEPS]
    for name, rounds in results.items():
        gaps = [abs(a - b) for r in rounds for a, b in zip(r.losses, reference, strict=False)]
        seconds, peak, first_step = (
            statistics.median(getattr(result, key) for result in rounds) for key in MEASURES
        )
        use = f"{job['flops'] / seconds / ranks / peak_flops:6.1%}" if peak_flops else ""
        print(
            f"{name:10} {rounds[0].micro_batch:11} {job['tokens'] / seconds:9,.0f} "
            f"{peak / 2**20:9,.0f} {first_step:9.1f} s {max(gaps):9.1e} {use}"
        )
        if not all(gap <= LOSS_TOLERANCE[job["precision"]] for gap in gaps):
            sys.exit(f"{name} did not train the same job: {rounds[0].losses} against {reference}")
    ours = results["isotrain"]
    for name in CONTENDERS[1:]:
        peer = results[name]
        print(
            f"against {name}: {ratio(peer, ours, 'seconds')} x the speed, "
            f"{ratio(ours, peer, 'peak')} of the memory, "
            f"{ratio(ours, peer, 'first_step')} of the time to the first step",
            flush=True,
        )


def ratio(above: list[Result], below: list[Result], key: str) -> str:
    """The median over the rounds, with the range."""
    ratios = [getattr(a, key) / getattr(b, key) for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def gpu_peak_flops(job: dict[str, Any]) -> float | None:
    """Dense FLOP/s of one GPU in the job's precision; None on the CPU."""
    import torch

    if not torch.cuda.is_available():
        return None
    if "peak_tflops" in job:
        return job["peak_tflops"] * 1e12
    known = {"A100": (19.5, 312), "H100 80GB HBM3": (67, 989), "H200": (67, 989)}
    for model, (fp32, bf16) in known.items():
        if model in torch.cuda.get_device_name():
            return (bf16 if job["precision"] == "bf16" else fp32) * 1e12
    print("Give --peak-tflops to see this GPU's model FLOP utilisation.", file=sys.stderr)
    return None


def run(command: list[str], environment: Any) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


if __name__ == "__main__":
    main()
