"""One step of Isotrain, and one of Trainer with Liger, under the pricing of roofline_pricing.py."""

import contextlib
import os
from datetime import timedelta
from unittest import mock

import peft
import torch
import torch.distributed as dist
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from gpu_peer import collator
from isotrain.compose.compose import compose
from isotrain.distributed.deepspeed.backend import join
from isotrain.model.attention import backends
from isotrain.model.description import describe
from isotrain.model.parameter_shard import LocalParameter
from isotrain.preflight.prepare import prepare
from isotrain.runtime.feeds.choice import training_feed
from isotrain.runtime.grid import Grid
from isotrain.runtime.job import RankInfo
from isotrain.runtime.loader import loader_for
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.training.assembly import assemble
from roofline_pricing import GPU


def isotrain_step(pricing, overrides, folder):
    """The run's own checks, assembly and engine, with fakes for weights. Returns its rows too."""
    config = compose([*overrides, "model.pretrained=false", "train.steps=1"])
    # These would need values from kernels that cannot run here.
    with mock.patch("isotrain_plugins.liger.checks.fault_at_launch", return_value=None):
        job = prepare(config, folder)
    if not dist.is_initialized():
        os.environ["LOCAL_RANK"] = "0"
        store = dist.HashStore()
        store.set_timeout(timedelta(minutes=10))
        join(RankInfo(), "cuda", store)
    torch.backends.cuda.enable_cudnn_sdp(False)  # `join` does so, and the peer undoes it.
    # Nothing can be timed here, so `auto` stays with torch's own kernel.
    backends.activate(config.train.attention_kernel.replace("auto", backends.FLASH))
    folder.mkdir(exist_ok=True)
    config, agreed, rows = job.config, job.agreement, job.data.train
    run = Run(config, folder, lambda: describe(config.model, config.task), GPU, steps=1)
    run.plugins, run.grid, run.data = Plugins(config, agreed.plugins), Grid().connected(), job.data
    run.attention, run.micro_tokens = agreed.attention, config.train.micro_tokens
    run.micro_batch = agreed.micro_batch

    def fill(local, value, device):
        parameter = local.parameter
        fake = pricing.fake(parameter).requires_grad_(parameter.requires_grad)
        vars(fake).update(vars(parameter), _is_param=True)
        torch.utils.swap_tensors(parameter, fake)

    with (
        pricing,
        mock.patch("isotrain.runtime.build._initial_part"),
        mock.patch.object(LocalParameter, "fill", fill),
        mock.patch.object(
            torch.nn.Module, "_apply", lambda module, _: module
        ),  # Fakes cannot move.
    ):
        feed = training_feed(run, job.data, {})
        engine = assemble(run, job, feed, None)
        batch = loader_for(run, rows).load(*feed.order.step_rows(1))
        batch = run.objective.prepare(feed, batch)
        around_passes = engine._around_step

        @contextlib.contextmanager
        def passes():
            with pricing.during("passes"), around_passes():
                yield

        engine._around_step = passes
        # A run's first pass checks the loss, and its first update makes the optimizer's state.
        for micro_batches in (batch.micro_batches[-1:], batch.micro_batches):
            pricing.take()
            with pricing.during("update"):
                engine.train(micro_batches, batch.targets)
    return pricing.take(), [rows.row(int(index)) for index in batch.indices], run


def trainer_step(pricing, model_folder, rows, micro_batch, padding_free, dropout):
    """What Trainer's loop does with `use_liger_kernel`, `bf16` and PEFT's adapters."""
    torch.backends.cuda.enable_cudnn_sdp(True)  # It gets cuDNN's speed, and its plans for free.
    torch.manual_seed(0)  # The seed of an Isotrain step would give it Isotrain's dropout.
    AttentionInterface.register("padding_free", _padding_free_attention)
    attention = "padding_free" if padding_free else "sdpa"
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model_folder, use_cache=False)
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
        _apply_liger_kernel_to_instance(model)
        options = {"r": 16, "lora_alpha": 32, "lora_dropout": dropout, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            module._parameters[name] = torch.nn.Parameter(pricing.fake(old), old.requires_grad)
        for name, old in module.named_buffers(recurse=False):
            module._buffers[name] = pricing.fake(old)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, collate = torch.optim.AdamW(trained, fused=True), collator("flash", padding_free)
    batches = [collate(rows[at : at + micro_batch]) for at in range(0, len(rows), micro_batch)]
    targets = sum(int((batch["labels"] != -100).sum()) for batch in batches)

    def update():
        with pricing.during("update"):
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    with pricing:
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        update()  # The first one makes the optimizer's state.
        pricing.take()
        for batch in batches:
            inputs = {
                key: value.to(GPU, non_blocking=True) if torch.is_tensor(value) else value
                for key, value in batch.items()
            }
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.train()(**inputs, num_items_in_batch=targets).loss
            loss.backward()
        update()
    return pricing.take()


def _padding_free_attention(module, query, key, value, mask, cu_seq_lens_q, max_length_q, **_):
    """It stands for the flash-attn package, which has the same kernel."""
    by_token = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    sizes = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    return varlen_attn(*by_token, *sizes, window_size=(-1, 0), enable_gqa=True)[None], None
