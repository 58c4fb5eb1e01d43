"""`recipe=shakespeare` on nanoGPT's split of a text: the first 90% trains, the rest validates.

python benchmarks/shakespeare.py tinyshakespeare.txt [overrides]
"""

import sys
import tempfile
from pathlib import Path

import isotrain


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    cut = int(len(text) * 0.9)
    with tempfile.TemporaryDirectory() as scratch:
        train, validation = Path(scratch) / "train.txt", Path(scratch) / "val.txt"
        train.write_text(text[:cut], encoding="utf-8")
        validation.write_text(text[cut:], encoding="utf-8")
        files = [f"data.train={train}", f"data.eval={validation}", f"run.dir={scratch}/run"]
        _, summary = isotrain.train(["recipe=shakespeare", *files, *sys.argv[2:]])
    print(f"validation loss {summary['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
