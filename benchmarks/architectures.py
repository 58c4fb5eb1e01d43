"""Tries every causal architecture of transformers on six layouts, and writes docs/models.md.

    python benchmarks/architectures.py [--results FILE] [MODEL_TYPE...]

Each cell is `isotrain verify` on the architecture's full-size default config, which `verify`
shrinks. With --results, what FILE already holds is not tried again, unless it is named. The exit
status is 1 if any cell is a mismatch or a crash.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from isotrain import UserError
from isotrain.launch import workers
from isotrain.testing import check_layouts
from isotrain.tools.verify.check import ONE_SEED_ONLY

LAYOUTS = {
    "plain": "",
    "ZeRO-3": "cluster.devices=2 parallel.zero=3",
    "LoRA": "plugins.lora.enabled=true",
    "packing": "data.pack=true data.seq_len=128",
    "pipeline": "cluster.devices=2 parallel.pipeline=2",
    "tensor": "cluster.devices=2 parallel.tensor=2",
}
# transformers does not list these as causal, but they are decoders with a tower.
WITH_TOWERS = ("idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl")
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# Settings that these defaults leave open, and every published config has.
COMPLETIONS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8}, "ffn_config": {"moe_top_k": 4}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 1, "<image>": 2}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "marian": {"decoder_vocab_size": 259, "pad_token_id": 0},  # as for the bytes tokenizer
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}
PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MATCHES, REFUSED, FAULT, UNBUILT = "matches", "refused: ", "fault: ", "unbuilt: "
SEED = "seed: "
MARKS = {MATCHES[:5]: "yes", REFUSED[:5]: "-", FAULT[:5]: "FAULT", SEED[:5]: "seed"}
Results = dict[str, dict[str, str]]


def model_types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_TOWERS})


def save_default_config(name: str, folder: str) -> str | None:
    """Returns why transformers itself cannot build this model, if it cannot."""
    try:
        config = hf.AutoConfig.for_model(name, **COMPLETIONS.get(name, {}))
        config.is_encoder_decoder = False  # BART and its kin count as their decoders
        for key in ("is_decoder", "causal"):
            if hasattr(config, key):
                setattr(config, key, True)
        config.save_pretrained(folder)
        auto = hf.AutoModelForMultimodalLM if name in WITH_TOWERS else hf.AutoModelForCausalLM
        with torch.device("meta"):
            auto.from_config(config)
    except Exception as error:
        return " ".join(str(error).split())
    return None


def row(name: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        if cause := save_default_config(name, folder):
            return {"plain": UNBUILT + cause}
        workers.warm_up(from_here=True)  # so that no worker imports the model's code again
        words = [f"model.name={folder}", "model.pretrained=false", "model.tokenizer=bytes"]
        cells: dict[str, str] = {}
        for title, layout in LAYOUTS.items():
            cells[title] = cell(words, layout).replace(folder, name)
            if cells["plain"] != MATCHES:
                break
        return cells


def cell(words: list[str], layout: str) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check_layouts(*words, layouts=[layout])
    except UserError as error:
        return REFUSED + str(error)
    except Exception as error:
        return (SEED if ONE_SEED_ONLY in str(error) else FAULT) + str(error)
    return MATCHES


def page(results: Results) -> str:
    built = {name: cells for name, cells in results.items() if UNBUILT not in cells["plain"]}
    groups = defaultdict(list)
    for name, cells in built.items():
        if cells["plain"] == MATCHES:
            groups[tuple(MARKS[cells[title][:5]] for title in list(LAYOUTS)[1:])].append(name)
    trains = sum(map(len, groups.values()))
    introduction = (
        "That checks your own model and layout. For the table, "
        "`benchmarks/architectures.py` ran [`verify`](verify.md) on the CPU for every causal "
        f"architecture of transformers {version('transformers')}, from its full-size default "
        "config with random weights. The script lists the few settings that it adds. "
        f"Of the {len(built)} that transformers can build, {trains} "
        f"({trains / len(built):.0%}) train as the plain PyTorch loop does."
    )
    legend = (
        'A dash means that the option is refused before launch. "seed" marks a mismatch with the '
        "default seed and [a match with the next](verify.md#finding-the-fault)."
    )
    command = "isotrain verify model.name=Qwen/Qwen3-8B data.train=notes.txt data.pack=true"
    purpose = (
        "Look here before you train a model, to see which layouts and options its architecture "
        "takes. Find it by the `model_type` in its `config.json`."
    )
    lines = ["# Supported models", "", textwrap.fill(purpose, 100), ""]
    lines += ["```console", command, "```", ""]
    for paragraph in (introduction, legend):
        lines += [textwrap.fill(paragraph, 100, break_on_hyphens=False), ""]
    lines += [f"| {' | '.join(list(LAYOUTS)[1:])} | model types |", "|---" * len(LAYOUTS) + "|"]
    for marks, names in sorted(groups.items(), reverse=True):
        lines.append(f"| {' | '.join(marks)} | {', '.join(names)} |")
    lines += ["", "## Not supported", ""]
    for name, cells in built.items():
        if cells["plain"] != MATCHES:
            cause = re.split(r"\n|(?<=\.) (?=Use|Set)", cells["plain"].partition(": ")[2])[0]
            lines.append(f"- {name}: {cause}")
    others = ", ".join(name for name in results if name not in built)
    untried = f"Not tried, since transformers could not build them from their defaults: {others}."
    return "\n".join([*lines, "", textwrap.fill(untried, 100), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the cells")
    parser.add_argument("--jobs", type=int, default=2, help="architectures at a time")
    options = parser.parse_args()
    kept, every = options.results, model_types()
    results: Results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    names = options.names or [name for name in every if name not in results]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"ISOTRAIN_CACHE": scratch, "TRANSFORMERS_VERBOSITY": "error"}
        context = get_context("forkserver")
        context.set_forkserver_preload([workers.PRELOAD, "isotrain.tools.verify.scale", "peft"])
        with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
            for name, cells in zip(names, pool.map(row, names), strict=True):
                results[name] = cells
                print(name, *(f"{key}: {text[:7]}" for key, text in cells.items()), flush=True)
                if kept:
                    kept.write_text(json.dumps(results, indent=1))
    if results.keys() >= set(every):
        PAGE.write_text(page(dict(sorted(results.items()))))
    texts = [text for cells in results.values() for text in cells.values()]
    faults = [text for text in texts if text.startswith((FAULT, SEED))]
    print(*faults if options.names else (), sep="\n\n", file=sys.stderr)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
