"""The peers of speed.py: Trainer on DeepSpeed, and a bare PyTorch loop. Started by torchrun."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CUDA = torch.cuda.is_available()


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def padded(sequences: list[list[int]], fill: int) -> torch.Tensor:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], -100),
    }


def load_model(job: dict[str, Any], dtype: torch.dtype) -> Any:
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    model.config.use_cache = False
    if job["lora"]:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(**job["lora"]))
        if job["lora_start"]:
            start = torch.load(job["lora_start"])
            for name, parameter in model.base_model.model.named_parameters():
                if parameter.requires_grad:
                    parameter.data.copy_(start[name])
    return model.train()


def trainer(job: dict[str, Any], rows: list[Any], record: Any) -> None:
    import deepspeed
    from transformers import Trainer, TrainerCallback, TrainingArguments

    # Spares it a minute of compiling an op that training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    class Recorder(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                record(logs["loss"])

    arguments = TrainingArguments(
        output_dir=job["out"],
        use_cpu=not CUDA,
        bf16=job["precision"] == "bf16",
        max_steps=job["steps"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["global_batch"] // RANKS // job["micro_batch"],
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=CUDA,
        deepspeed={
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": job["zero"], "reduce_bucket_size": "auto"},
        },
    )
    peer = Trainer(
        load_model(job, torch.bfloat16 if arguments.bf16 else torch.float32),
        arguments,
        data_collator=collate,
        train_dataset=rows,
        callbacks=[Recorder()],
    )
    peer.train()
    assert isinstance(peer.model_wrapped, deepspeed.DeepSpeedEngine)
    assert arguments.world_size == RANKS


def bare(job: dict[str, Any], rows: list[Any], record: Any) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if CUDA else torch.device("cpu")
    model = load_model(job, torch.float32).to(device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if RANKS > 1:
        dist.init_process_group("nccl" if CUDA else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(trained, job["lr"], weight_decay=0.0, fused=True)
    size, micro = job["global_batch"], job["micro_batch"]
    for step in range(job["steps"]):
        batch = rows[step * size : (step + 1) * size]
        tokens = sum(len(row["labels"]) - 1 - row["labels"][1:].count(-100) for row in batch)
        own, total = batch[RANK::RANKS], torch.zeros((), device=device)
        for start in range(0, len(own), micro):
            inputs = {k: v.to(device) for k, v in collate(own[start : start + micro]).items()}
            more = RANKS > 1 and start + micro < len(own)
            with model.no_sync() if more else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, job["precision"] == "bf16"):
                    loss = model(**inputs, num_items_in_batch=tokens).loss
                (loss * RANKS).backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if RANKS > 1:
            dist.all_reduce(total)
        record(total.item())


def main() -> None:
    job = json.loads(Path(sys.argv[2]).read_text())
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    steps = []
    peer = {"trainer": trainer, "bare": bare}[sys.argv[1]]
    peer(job, rows, lambda loss: steps.append({"loss": loss, "time": time.time()}))
    if CUDA:
        peak = torch.cuda.max_memory_allocated(int(os.environ["LOCAL_RANK"]))
    else:
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    (Path(job["out"]) / f"rank-{RANK}.json").write_text(json.dumps({"steps": steps, "peak": peak}))


if __name__ == "__main__":
    main()
