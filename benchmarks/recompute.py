"""Activation bytes and step time with and without recompute, on layers of SmolLM2-135M's shape.

python benchmarks/recompute.py
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import isotrain

VOCABULARY = 259
# Scope, attention dropout, and the most that it may keep and take.
CASES = [("layer", 0.0, 0.12, 1.4), ("attention", 0.1, 0.35, 1.35)]


def train(folder: Path, arguments: argparse.Namespace, *overrides: str) -> tuple[float, dict]:
    """The fastest step after the first, and the plugin's report."""
    sizes = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": arguments.layers,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    result = isotrain.train(
        [
            *(f"model.config.{key}={value}" for key, value in sizes.items()),
            *["model.pretrained=false", "model.tokenizer=bytes", "train.global_batch=1"],
            f"data.train={folder / 'rows.jsonl'}",
            f"data.seq_len={arguments.tokens}",
            f"train.steps={arguments.steps}",
            "cluster.threads=1",
            "plugins.fused_layers.enabled=false",  # the model's own layers, as on a GPU
            "data.eval=null",
            f"run.dir={tempfile.mkdtemp(dir=folder)}",
            *overrides,
        ]
    )
    lines = (result.dir / "metrics.jsonl").read_text().splitlines()
    seconds = min(json.loads(line)["step_seconds"] for line in lines[1:])
    return seconds, result.summary["plugins"].get("recompute", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--scope", choices=[case[0] for case in CASES], help="default: both")
    arguments = parser.parse_args()
    table = [
        "scope      dropout  MiB kept  without  share (target)  s/step  without  ratio (target)"
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ids = random.Random(0).choices(range(VOCABULARY), k=arguments.tokens)
        (folder / "rows.jsonl").write_text(json.dumps({"input_ids": ids}) + "\n")
        for scope, dropout, most_share, most_time in CASES:
            if arguments.scope not in (None, scope):
                continue
            model = f"model.config.attention_dropout={dropout}"
            plugin = ["plugins.recompute.enabled=true", f"plugins.recompute.scope={scope}"]
            without, _ = train(folder, arguments, model)
            seconds, report = train(folder, arguments, model, *plugin)
            kept, baseline = report["activation_bytes"], report["baseline"]["activation_bytes"]
            table.append(
                f"{scope:<10} {dropout:>7} {kept / 2**20:>9.1f} {baseline / 2**20:>8.1f} "
                f"{kept / baseline:>6.1%} {f'({most_share:.0%})':>8} {seconds:>7.2f} "
                f"{without:>8.2f} {seconds / without:>6.2f} {f'({most_time})':>8}"
            )
    print("\n".join(table))


if __name__ == "__main__":
    main()
