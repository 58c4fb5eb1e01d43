"""An ESTIMATE of a step of Llama 3 8B with LoRA on an H100, for Isotrain and Trainer with Liger.

    python tests/soft_cuda python benchmarks/roofline.py [JOB...] [--operators] [--set KEY=VALUE]

Nothing is timed: the step runs at full size on fake CUDA tensors, and roofline_pricing.py prices
its operators. On a GPU, run it without `python tests/soft_cuda`, and compare it with gpu.py.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import LlamaConfig

from gpu import LLAMA_8B, write_chats
from roofline_pricing import Pricing
from roofline_steps import isotrain_step, trainer_step

LENGTH = 4096
# Each job's data, rows in a step, and adapters' dropout. The first and third are gpu.py's.
JOBS = {
    "packed": ("chats.jsonl", 4, 0.0),
    "documents": ("documents.jsonl", 4, 0.0),
    "chats": ("chats.jsonl", 64, 0.0),
    "dropout": ("chats.jsonl", 4, 0.05),
}
PARTS = ["products", "adapters' products", "attention", "Triton kernels", "elementwise", "loss"]
PARTS += ["update", "idle"]


def write_inputs(folder, **sizes):
    LlamaConfig(**LLAMA_8B | sizes, max_position_embeddings=2 * LENGTH).save_pretrained(folder)
    write_chats(folder / "chats.jsonl", 1000)
    document = json.dumps({"input_ids": [3 + position % 1000 for position in range(LENGTH)]})
    (folder / "documents.jsonl").write_text(f"{document}\n" * 4)


def overrides_of(job, folder):
    """These micro-batches fit the card without recomputing, on both sides."""
    data, rows, dropout = JOBS[job]
    words = ["recipe=llama3-8b-lora", f"model.name={folder}", f"data.train={folder / data}"]
    words += ["data.eval=null", f"data.seq_len={LENGTH}", f"data.pack={job != 'chats'}"]
    words += [f"train.global_batch={rows}", f"train.micro_tokens={LENGTH}"]
    return [*words, f"plugins.lora.dropout={dropout}", "plugins.recompute.enabled=false"]


def peers_of(job, rows):
    """Trainer's settings by name: its rows, its micro-batch, and whether it is padding-free."""
    if job != "chats":
        return {"Trainer": (rows, 1, job != "documents")}
    by_length = sorted(rows, key=lambda row: -len(row["input_ids"]))
    return {
        "Trainer, its defaults": (rows, 8, False),
        "Trainer, sorted by length": (by_length, 16, False),
        "Trainer, padding-free": (rows, 32, True),
    }


def estimates(jobs, folder, more):
    """Ours all come first, since Liger's patch for Trainer changes transformers for good."""
    pricing, ours = Pricing(LLAMA_8B["vocab_size"]), {}
    for job in jobs:
        ours[job] = isotrain_step(pricing, [*overrides_of(job, folder), *more], folder / "run")[:2]
    for job, (estimate, rows) in ours.items():
        tokens = sum(len(row.input_ids) for row in rows)
        yield job, "Isotrain", estimate, tokens
        for name, settings in peers_of(job, list(map(as_record, rows))).items():
            yield job, name, trainer_step(pricing, folder, *settings, JOBS[job][2]), tokens


def as_record(row):
    record = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
    return record | {"segments": row.segments} if len(row.segments) > 1 else record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--operators", action="store_true", help="list the costliest operators")
    parser.add_argument("--set", action="append", default=[], help="an override for Isotrain")
    arguments = parser.parse_args()
    print("Estimates for one H100, not measurements. The parts are in microseconds a token.\n")
    columns = ["job", "trainer", "tokens/s", *PARTS, "launches", "waits"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        for job, who, estimate, tokens in estimates(arguments.jobs, folder, arguments.set):
            cells = [job, who, f"{tokens / estimate.seconds:,.0f}"]
            cells += [f"{1e6 * estimate.parts[part] / tokens:.1f}" for part in PARTS]
            cells += [f"{estimate.calls.total():,}", str(len(estimate.waits))]
            print(f"| {' | '.join(cells)} |", flush=True)
            costliest = estimate.operators.most_common(16) if arguments.operators else []
            for operator, seconds in costliest:
                print(f"    {1e6 * seconds / tokens:5.2f}  {operator}")


if __name__ == "__main__":
    main()
