"""Finds what the user probably meant."""

import difflib
import re
from collections.abc import Iterable

# Names from transformers' Trainer, TRL and axolotl.
OTHER_NAMES = {
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "attn_implementation": "model.attention",
    "base_model": "model.name",
    "batch_size": "train.global_batch",
    "bf16": "train.precision",
    "block_size": "data.seq_len",
    "dataset_name": "data.train",
    "datasets": "data.train",
    "eval_steps": "eval.every",
    "evals_per_epoch": "eval.per_epoch",
    "fp16": "train.precision",
    "gradient_accumulation_steps": "train.global_batch",
    "learning_rate": "optimizer.lr",
    "lr_scheduler": "schedule",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "train.clip",
    "max_length": "data.seq_len",
    "max_samples": "data.limit",
    "max_seq_length": "data.seq_len",
    "max_steps": "train.steps",
    "micro_batch_size": "train.micro_batch",
    "model_name_or_path": "model.name",
    "nnodes": "cluster.hosts",
    "node_rank": "cluster.host_rank",
    "nproc_per_node": "cluster.devices",
    "num_epochs": "train.epochs",
    "num_train_epochs": "train.epochs",
    "optim": "optimizer",
    "output_dir": "run.dir",
    "packing": "data.pack",
    "per_device_train_batch_size": "train.micro_batch",
    "run_name": "run.name",
    "sample_packing": "data.pack",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "saves_per_epoch": "checkpoint.per_epoch",
    "sequence_len": "data.seq_len",
    "tokenizer_name": "model.tokenizer",
    "torch_compile": "train.compile",
    "train_file": "data.train",
    "train_on_inputs": "data.train_on_prompts",
    "val_set_size": "data.eval",
    "validation_file": "data.eval",
    "warmup_ratio": "schedule.warmup_ratio",
}
# These names' values do not carry over as they are.
OTHER_UNITS = {
    "gradient_accumulation_steps": "It counts rows per step over all ranks; accumulation follows.",
}
# These names have no equivalent among the core's keys.
_A_PLUGINS_JOB = "A plugin does this: `isotrain plugins` lists them."
OTHER_WAYS = {
    "adapter": _A_PLUGINS_JOB,
    "fsdp": "Use parallel.zero=3.",
    "gradient_checkpointing": _A_PLUGINS_JOB,
    "load_best_model_at_end": _A_PLUGINS_JOB,
    "load_in_4bit": _A_PLUGINS_JOB,
    "load_in_8bit": _A_PLUGINS_JOB,
    "logging_steps": "Every step is logged.",
    "report_to": _A_PLUGINS_JOB,
    "resume_from_checkpoint": "The same command again resumes.",
    **dict.fromkeys(
        ("assistant_only_loss", "completion_only_loss", "train_on_prompt"),
        "Replies and completions are trained, and prompts are not. To train on all of a record, "
        "set data.train_on_prompts=true.",
    ),
}


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """Return a sentence with a leading space, or nothing."""
    match = nearest(word, candidates)
    return f" Did you mean {match}?" if match else ""


def one_of(choices: Iterable[str], joint: str = "or") -> str:
    *first, last = list(choices) or ["none"]
    return f"{', '.join(first)} {joint} {last}" if first else last


def children(parent: str, keys: Iterable[str]) -> dict[str, str]:
    """The dotted keys that lie directly under `parent`, by their last name."""
    return {key.rpartition(".")[2]: key for key in keys if key.rpartition(".")[0] == parent}


def nearest_key(key: str, known: list[str]) -> str | None:
    """Try a close sibling, another tool's name, the same name elsewhere, then any likeness."""
    parent, _, name = key.rpartition(".")
    siblings = children(parent, known)
    if match := nearest(name, siblings, cutoff=0.8):
        return siblings[match]
    if name in OTHER_NAMES and not key.startswith("plugins."):
        return OTHER_NAMES[name]
    if name in OTHER_WAYS:
        return None
    moved = [k for k in known if k.endswith((f".{key}", f".{name}")) and k != key]
    if moved:
        return next((k for k in moved if k.endswith(f".{key}")), nearest(key, moved, cutoff=0))
    if match := nearest(name, siblings):
        return siblings[match]
    if parent and (longer := [sibling for sibling in siblings if sibling.startswith(name)]):
        return siblings[longer[0]]
    if parent and siblings:
        return None
    others = [k for k in known if not key.startswith(f"{k}.")]
    flat = {k.removeprefix("plugins."): k for k in others}
    match = nearest(key.replace("_", "."), flat, cutoff=0.7)
    match = flat[match] if match else nearest(key, others)
    # Two long names can look alike only because they share a section, so compare their ends.
    return match if match and _alike_at_the_end(key, match) else None


def _alike_at_the_end(key: str, other: str) -> bool:
    last, words = re.split(r"[._]", key)[-1], re.split(r"[._]", other)
    return nearest(last, [*words, "".join(words), "".join(words[-2:])], 0.7) is not None
