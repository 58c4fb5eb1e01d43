"""The peak memory of a quantised LoRA run's rank, and of its export. It needs Linux.

    python benchmarks/export_memory.py

It exits 1 if an export takes more than its training.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, LlamaConfig

import isotrain

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 16, "vocab_size": 4096}
METER = """
from isotrain import hookimpl

@hookimpl
def export_model(model, run):
    import torch
    from isotrain.training.summary import peak_memory

    save = model.save_pretrained

    def measured(*args, **kwargs):
        save(*args, **kwargs)
        (run.dir / "export_peak").write_text(str(peak_memory(torch.device("cpu"))))

    model.save_pretrained = measured
"""


def main():
    rng, peaks = random.Random(0), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)).save_pretrained(folder / "model")
        examples = ({"input_ids": rng.choices(range(4096), k=32)} for _ in range(4))
        (folder / "rows.jsonl").write_text("".join(json.dumps(one) + "\n" for one in examples))
        (folder / "meter.py").write_text(METER)
        common = [f"model.name={folder / 'model'}", f"data.train={folder / 'rows.jsonl'}"]
        common += ["train.steps=2", "train.global_batch=2", "plugins.lora.enabled=true"]
        common += [f"plugins.meter.file={folder / 'meter.py'}"]
        for plugin in ("int8", "nf4"):
            run = isotrain.train(
                [*common, f"plugins.{plugin}.enabled=true", f"run.dir={folder / plugin}"]
            )
            peaks[plugin] = (
                run.summary["peak_memory_bytes"],
                int((run.dir / "export_peak").read_text()),
            )
    print(f"{run.summary['parameters'] / 1e6:.0f}M parameters in {run.summary['precision']}")
    for plugin, (training, export) in peaks.items():
        print(
            f"{plugin}: training {training / 2**20:,.0f} MiB, export {export / 2**20:,.0f} MiB, "
            f"or {export / training:.2f} of it"
        )
    sys.exit(any(export > training for training, export in peaks.values()))


if __name__ == "__main__":
    main()
