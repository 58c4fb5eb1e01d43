"""Times `isotrain plan` on a 70B model and 64 GPUs, imports and the ranking of layouts included.

    python benchmarks/plan_speed.py [key=value ...]

It exits 1 if that takes more than 30 s or 2 GB.
"""

import resource
import subprocess
import sys
import tempfile
import time

from transformers import LlamaConfig

MOST_SECONDS, MOST_BYTES = 30, 2e9
LLAMA_70B = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
)
CLUSTER = ["cluster.hosts=8", "cluster.devices=8", "cluster.memory_gb=80", "--device", "cuda"]
BATCH = ["data.seq_len=4096", "train.global_batch=256"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        LLAMA_70B.save_pretrained(folder)
        plan = [sys.executable, "-m", "isotrain", "plan", f"model.name={folder}"]
        started = time.perf_counter()
        subprocess.run([*plan, *CLUSTER, *BATCH, *sys.argv[1:]], check=True)
        seconds = time.perf_counter() - started
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    resident = used.ru_maxrss * 1024
    print(
        f"\n{seconds:.1f} s ({used.ru_utime + used.ru_stime:.1f} s of CPU time) and "
        f"{resident / 1e9:.2f} GB resident; the targets are {MOST_SECONDS} s and 2 GB."
    )
    return int(seconds > MOST_SECONDS or resident > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
