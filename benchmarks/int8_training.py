"""Trains twice, in floating point and in int8, and compares the held-out losses.

    python benchmarks/int8_training.py shakespeare tinyshakespeare.txt OUT [key=value ...]
    python benchmarks/int8_training.py lora alpaca_en_demo.json OUT [key=value ...]

The runs stay under OUT, so the same command resumes.
"""

import argparse
import json
from pathlib import Path

import isotrain

LORA = """model.name=HuggingFaceTB/SmolLM2-135M plugins.lora.enabled=true data.eval=0.03
    data.seq_len=128 train.steps=24 train.global_batch=4 train.micro_batch=2 optimizer.lr=5e-4"""


def shakespeare(text: Path, out: Path) -> list[str]:
    """The first 90% trains and the rest is held out, as in nanoGPT."""
    whole = text.read_text(encoding="utf-8")
    cut = len(whole) * 9 // 10
    (out / "train.txt").write_text(whole[:cut], encoding="utf-8")
    (out / "val.txt").write_text(whole[cut:], encoding="utf-8")
    files = [f"data.train={out / 'train.txt'}", f"data.eval={out / 'val.txt'}"]
    return ["recipe=shakespeare", "run.sample=null", *files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["shakespeare", "lora"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments, overrides = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.job == "shakespeare":
        settings, mode = shakespeare(arguments.data, arguments.out), "train"
    else:
        settings, mode = [*LORA.split(), f"data.train={arguments.data}"], "frozen"

    losses = {}
    int8 = ["plugins.int8.enabled=true", f"plugins.int8.mode={mode}"]
    for name, extra in (("int8", int8), ("fp32", [])):
        folder = arguments.out / name
        isotrain.train([*settings, *extra, "train.precision=fp32", f"run.dir={folder}", *overrides])
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
        losses[name] = last["eval_loss"]
        print(
            f"{name}: held-out loss {losses[name]:.4f} on {last['eval_tokens']} tokens", flush=True
        )
    print(f"int8 mode={mode} is {losses['int8'] / losses['fp32'] - 1:+.2%} from fp32")


if __name__ == "__main__":
    main()
