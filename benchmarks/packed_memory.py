"""A rank's peak memory with one long packed row, and with the same tokens unpacked in one pass.

    python benchmarks/packed_memory.py [OVERRIDES...]

It exits 1 if the packed row takes over 1.25 times as much as either unpacked form.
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
CASES = {  # the length of an example, and the overrides
    "separate rows": (LENGTH, UNPACKED),
    "one long example": (EXAMPLES * LENGTH, [*PACKED, "data.pack=false"]),
    "one packed row": (LENGTH, PACKED),
    "one packed row, with a mask": (LENGTH, [*PACKED, "train.packed_attention=mask"]),
}


def main():
    tokens, peaks = random.Random(0).choices(range(256), k=EXAMPLES * LENGTH), {}
    with tempfile.TemporaryDirectory() as name:
        rows = Path(name, "rows.jsonl")
        common = ["recipe=tiny", f"data.train={rows}", "data.eval=null", "train.steps=1"]
        common += ["model.config.max_position_embeddings=32768", "run.sample=null", *sys.argv[1:]]
        for number, (case, (length, words)) in enumerate(CASES.items()):
            examples = (tokens[start : start + length] for start in range(0, len(tokens), length))
            rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in examples))
            summary = isotrain.train([*common, *words, f"run.dir={name}/{number}"]).summary
            peaks[case] = summary["peak_memory_bytes"], summary["loss"]
    unpacked = min(peaks["separate rows"][0], peaks["one long example"][0])
    for case, (peak, loss) in peaks.items():
        print(f"{case:<30}{peak / 2**20:>8,.0f} MiB {peak / unpacked:>6.2f}   loss {loss:.6f}")
    sys.exit(peaks["one packed row"][0] > TARGET * unpacked)


if __name__ == "__main__":
    main()
