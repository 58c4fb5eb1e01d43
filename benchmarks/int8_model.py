"""A whole model in frozen int8, beside fp32, bf16 and bitsandbytes' Linear8bitLt.

    python benchmarks/int8_model.py perplexity TEXT [--tokens 8192]
    python benchmarks/int8_model.py speed TEXT [--device cuda]

Outliers are chosen on the start of TEXT, and everything is measured on its end.
"""

import argparse
import copy
import logging
import math
from pathlib import Path

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from int8_layers import Work, linear8bit, machine, show, timed
from isotrain_plugins.int8 import Options
from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.convert import Converter

ROW = 512
DECODED = 16


def base_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and "lora_" not in name and "lm_head" not in name
    }


class Variants:
    """Makes the contenders from a float model, with or without adapters. It calibrates once."""

    def __init__(self, model: nn.Module, calibration: torch.Tensor, device: torch.device) -> None:
        self.device = device
        self.converter = Converter(Options(), choose(device), lambda p: p.detach().float(), device)
        found = self.converter.survey(model, base_layers(model), {"input_ids": calibration})
        self.findings = list(found.values())

    def of(self, model: nn.Module, names: list[str]) -> dict[str, nn.Module]:
        models = {name: copy.deepcopy(model) for name in names}
        layers = base_layers(models["isotrain"])
        findings = dict(zip(layers, self.findings, strict=True))
        described = self.converter.replace(models["isotrain"], layers, findings)
        fp32_bytes = sum(4 * layer.weight.numel() for layer in layers.values())
        self.share = sum(entry["bytes"] for entry in described.values()) / fp32_bytes
        for name, layer in base_layers(models["bitsandbytes"]).items():
            models["bitsandbytes"].set_submodule(name, linear8bit(layer, self.device))
        for name in {"bf16", *(names if self.device.type == "cuda" else [])} - {"fp32"}:
            if name in models:
                models[name].to(torch.float16 if name == "bitsandbytes" else torch.bfloat16)
        return models


@torch.no_grad()
def perplexity(model: nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    return math.exp(sum(float(model(row, labels=row).loss) for row in rows.split(1)) / len(rows))


def lora_step(model: nn.Module, row: torch.Tensor) -> Work:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def work() -> None:
        model(input_ids=row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.train()
    return work


def decoding(model: nn.Module, first: torch.Tensor) -> Work:
    settings = {"min_new_tokens": DECODED, "max_new_tokens": DECODED, "pad_token_id": 0}
    model.eval()
    return lambda: model.generate(first, attention_mask=torch.ones_like(first), **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["perplexity", "speed"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=8192, help="for the perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-bf16-backward", dest="bf16_backward", action="store_false")
    arguments = parser.parse_args()
    device = arguments.device
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    torch.manual_seed(0)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    text = arguments.text.read_text(encoding="utf-8")
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    )
    rows = ids[: len(ids) // ROW * ROW].view(-1, ROW).to(device)
    variants = Variants(model, rows[: Options().calibration_tokens // ROW], device)
    print(f"{machine(device)}; back end {variants.converter.choice.backend.name}")
    print(
        "bitsandbytes: Linear8bitLt, int8 weights, threshold 6; train mode in the LoRA step alone"
    )

    if arguments.measure == "perplexity":
        held_out = rows[-max(1, arguments.tokens // ROW) :]
        exact = perplexity(model, held_out)
        print(f"fp32: perplexity {exact:.3f} on {held_out.numel()} tokens", flush=True)
        for name, variant in variants.of(model, ["isotrain", "bitsandbytes"]).items():
            value = perplexity(variant, held_out)
            print(f"{name}: {value:.3f} ({value / exact - 1:+.2%})", flush=True)
        print(f"converted weights take {variants.share:.1%} of their fp32 bytes")
        return

    names = ["fp32", "bf16", "isotrain", "bitsandbytes"]
    works = {name: decoding(one, rows[-1:, :1]) for name, one in variants.of(model, names).items()}
    show(
        f"decoding {DECODED} tokens",
        timed(works, device, arguments.rounds, best=True, enough=math.inf),
    )
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    models = variants.of(adapted, [n for n in names if n != "bf16" or arguments.bf16_backward])
    works = {name: lora_step(one, rows[-1:]) for name, one in models.items()}
    show(
        f"a LoRA step on {ROW} tokens",
        timed(works, device, arguments.rounds, best=True, enough=math.inf),
    )


if __name__ == "__main__":
    main()
