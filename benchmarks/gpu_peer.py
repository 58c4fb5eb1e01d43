"""The peer of gpu.py: Trainer with Liger and LoRA, at the fastest of the settings that work here.

It writes each job's best result so far, so that one that runs out of time still counts.
"""

import gc
import json
import sys
import time
from pathlib import Path

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from gpu import CUDA, STEPS, speed
from isotrain.training.summary import peak_memory

DEVICE = torch.device("cuda" if CUDA else "cpu")


def attentions():
    """Each with whether its rows are padding-free. Flash attention beats the others at that."""
    if CUDA and (is_flash_attn_3_available() or is_flash_attn_2_available()):
        return [(f"flash_attention_{3 if is_flash_attn_3_available() else 2}", True)]
    return [("sdpa", False), ("flex_attention" if CUDA else "sdpa", True)]


def examples_of(row):
    start = 0
    for length in row.get("segments") or [len(row["input_ids"])]:
        yield {key: row[key][start : start + length] for key in ("input_ids", "labels")}
        start += length


def collator(attention, flat):
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs="flash" in attention)

    def padded(rows, key, fill):
        tensors = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    def collate(rows):
        if flat or "segments" in rows[0]:
            return flatten([example for row in rows for example in examples_of(row)])
        # Padding on the right needs no mask, and without one sdpa takes its flash kernel.
        return {"input_ids": padded(rows, "input_ids", 0), "labels": padded(rows, "labels", -100)}

    return collate


def train(model, rows, size, micro_batch, attention, flat, folder):
    batches = [rows[step * size : (step + 1) * size] for step in range(STEPS)]
    # Sorted within each step, which pads least and keeps the step's rows.
    ordered = [
        row
        for batch in batches
        for row in sorted(batch, key=lambda r: -len(r["input_ids"]) * (not flat))
    ]
    marks, losses = [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            marks.append(time.perf_counter())

        def on_log(self, args, state, control, logs=None, **_):
            if "loss" in logs:
                torch.get_device_module(DEVICE).synchronize()
                marks.append(time.perf_counter())
                losses.append(logs["loss"])

    arguments = TrainingArguments(
        output_dir=folder / "peer",
        use_cpu=not CUDA,
        bf16=CUDA,
        use_liger_kernel=CUDA,
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=size // micro_batch,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=0.0,  # every setting then starts from the same weights
        logging_steps=1,
        logging_nan_inf_filter=False,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=CUDA,
    )
    model.base_model.model.set_attn_implementation(attention)
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    peer = Trainer(model, arguments, collator(attention, flat), ordered, callbacks=[Clock()])
    peer.train()
    peer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    steps = [
        {
            "loss": loss,
            "tokens": sum(len(row["input_ids"]) for row in batch),
            "seconds": end - start,
        }
        for loss, batch, start, end in zip(losses, batches, marks, marks[1:], strict=False)
    ]
    settings = f"{attention}, {'padding-free' if flat else 'as rows'}, micro-batch {micro_batch}"
    return {"steps": steps, "peak": peak_memory(DEVICE), "settings": settings}


def main():
    folder = Path(sys.argv[1])
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
    dtype = torch.bfloat16 if CUDA else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder / "whole", dtype=dtype, device_map=DEVICE)
    model.config.use_cache = False
    adapters = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, adapters)
    best = {}
    for attention, flat in attentions():
        for name, size, micro_batches in (("packed", 4, (1,)), ("chats", 64, (16, 32))):
            lines = (folder / f"{name}-rows.out").read_text().splitlines()
            rows = [json.loads(line) for line in lines]
            for micro_batch in micro_batches:
                try:
                    result = train(model, rows, size, micro_batch, attention, flat, folder)
                except Exception as error:  # out of memory, or a kernel that does not compile here
                    print(f"{name}, {attention}, {micro_batch}: {error!r}", file=sys.stderr)
                else:
                    best[name] = max(result, best.get(name, result), key=speed)
                    (folder / f"peer-{name}.json").write_text(json.dumps(best[name]))
                model.zero_grad()
                gc.collect()
    sys.exit(len(best) < 2)


if __name__ == "__main__":
    main()
