"""A rank's peak memory with one long packed row, and with the same examples as separate rows.

    python benchmarks/packed_memory.py [OVERRIDES...]

It exits 1 if the packed row takes over 1.25 times as much.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import isotrain

EXAMPLES, LENGTH, TARGET = 128, 250, 1.25
UNPACKED = [
    f"data.seq_len={LENGTH}",
    f"train.global_batch={EXAMPLES}",
    f"train.micro_batch={EXAMPLES}",
]
PACKED = [f"data.seq_len={EXAMPLES * LENGTH}", "data.pack=true", "train.global_batch=1"]
CASES = {
    "separate rows": UNPACKED,
    "one packed row": PACKED,
    "one packed row, with a mask": [*PACKED, "train.packed_attention=mask"],
}


def main():
    rng, peaks = random.Random(0), {}
    with tempfile.TemporaryDirectory() as name:
        rows = Path(name, "rows.jsonl")
        examples = ({"input_ids": rng.choices(range(256), k=LENGTH)} for _ in range(EXAMPLES))
        rows.write_text("".join(json.dumps(example) + "\n" for example in examples))
        common = ["recipe=tiny", f"data.train={rows}", "data.eval=null", "train.steps=1"]
        common += ["model.config.max_position_embeddings=32768", "run.sample=null", *sys.argv[1:]]
        for number, (case, words) in enumerate(CASES.items()):
            summary = isotrain.train([*common, *words, f"run.dir={name}/{number}"]).summary
            peaks[case] = summary["peak_memory_bytes"], summary["loss"]
    for case, (peak, loss) in peaks.items():
        ratio = peak / peaks["separate rows"][0]
        print(f"{case:<30}{peak / 2**20:>8,.0f} MiB {ratio:>6.2f}   loss {loss:.6f}")
    sys.exit(peaks["one packed row"][0] > TARGET * peaks["separate rows"][0])


if __name__ == "__main__":
    main()
