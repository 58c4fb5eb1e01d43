"""Liger's own kernels, in Triton's interpreter, follow the plain loop."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import isotrain
from isotrain import check_model_change
from isotrain_plugins.liger.fusing import fuse
from isotrain_plugins.liger.kernels import PLAIN
from support.faults import local_plugin
from support.gpu_path import GPU_PATH, need_the_interpreter
from support.planning import config_only, plan_of
from support.reference import Meaning, assert_follows, curve_of
from support.splits import layout, reference, train
from support.tiny import make_rows, save_model, save_rows

pytest.importorskip("liger_kernel")

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0}
SHARDED = "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"


@pytest.mark.parametrize(
    ("family", "counts"),
    [
        ("llama", (5, 2, 2)),
        ("qwen3", (9, 2, 2)),
        ("gemma2", (9, 2, 2)),  # its norms add one to their weights, and its gate is GELU
        ("phi3", (5, 2, 2)),  # one layer makes both the gate and what it gates
        ("cohere", (0, 0, 2)),  # its norms subtract the mean, and it rotates neighbouring pairs
    ],
)
def test_modules_are_fused_by_what_they_compute(family, counts):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES)).eval()
    found = []
    check = check_model_change(
        "", model, lambda m: found.extend(fuse(m, PLAIN).values()), torch.device("cpu")
    )
    assert check.ok and tuple(found) == counts


@pytest.fixture
def interpreted(monkeypatch):
    need_the_interpreter()
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def meaning_in(folder, family, **sizes):
    data = save_rows(folder / "rows.jsonl", make_rows(8, longest=9))
    return Meaning(save_model(folder / "model", family, **sizes), data, 2, 4, "sgd", lr=0.5)


@pytest.mark.soft_gpu
@pytest.mark.usefixtures("fp32_flash")
@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("gemma3_text", [*layout(data=2, zero=3), SHARDED]),
        ("qwen3", layout(pipeline=2, tensor=2, sequence=True)),
    ],
)
def test_the_gpu_path_follows_the_plain_loop(interpreted, tmp_path, family, split):
    meaning = meaning_in(tmp_path, family, sliding_window=5)
    run = train(meaning, tmp_path / "run", *GPU_PATH, *split, "plugins.recompute.enabled=true")
    assert all(run.summary["plugins"]["liger"].values())
    assert_follows(run.dir, reference(meaning))


@pytest.mark.soft_gpu
@pytest.mark.usefixtures("fp32_flash")
def test_it_works_with_lora_and_tokens(interpreted, tmp_path):
    meaning, lora = meaning_in(tmp_path, "llama"), ["plugins.lora.enabled=true"]
    fused = train(meaning, tmp_path / "fused", *lora, *GPU_PATH, "train.micro_tokens=20")
    off = ["plugins.liger.enabled=false", "train.micro_batch=1", "train.loss=model"]
    off += ["train.precision=fp32"]
    assert_follows(
        fused.dir, curve_of(train(meaning, tmp_path / "plain", *lora, *off).dir), weights=1e-5
    )


@pytest.mark.slow
def test_a_wrong_kernel_is_found_before_launch(interpreted, tmp_path):
    body = """
        @hookimpl
        def stand_down():
            from liger_kernel.ops import swiglu

            right = swiglu.swiglu_backward
            swiglu.swiglu_backward = lambda *inputs: [0.99 * grad for grad in right(*inputs)]

        ORDER = 0
    """
    broken = local_plugin(tmp_path, "broken", body)
    with pytest.raises(isotrain.UserError, match=r"liger.* fails on this device, in a small copy"):
        train(
            meaning_in(tmp_path, "llama"), tmp_path / "run", "plugins.liger.enabled=true", *broken
        )


@pytest.mark.slow
def test_the_plans_stand_ins_keep_what_the_kernels_keep(interpreted):
    script = Path(__file__).with_name("kept_bytes.py")
    real, planned, stock = json.loads(subprocess.check_output([sys.executable, script]))
    assert planned == pytest.approx(real, rel=0.02) and real < 0.8 * stock


def test_a_plan_for_gpus_counts_it(tmp_path):
    words = [*config_only(tmp_path), "cluster.memory_gb=8"]
    on, off = (
        plan_of([*words, f"plugins.liger.enabled={value}"], "cuda") for value in ("auto", "false")
    )
    assert "liger" in on["layout"]["plugins"]
    assert (
        on["stages"][0]["passes"]["activations"] < 0.8 * off["stages"][0]["passes"]["activations"]
    )


@pytest.mark.real_gpu("Liger's compiled kernels")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gpu_takes_the_whole_fast_path(tmp_path, precision):
    meaning = meaning_in(tmp_path, "qwen3").but(lr=0.1)
    run = train(meaning, tmp_path / "run", f"train.precision={precision}", "train.micro_batch=auto")
    assert {"liger", "unpad"} <= set(run.summary["plugins"]), run.summary["stood_down"]
    assert run.summary["layout"]["attention"] == ("by_example" if precision == "fp32" else "varlen")
    rounding = {} if precision == "fp32" else {"loss": 5e-3, "norm": 1e-2, "weights": 8e-3}
    assert_follows(run.dir, reference(meaning), **rounding)
