"""LoRA, int8 and nf4 reach a mixture's stacked experts."""

import bitsandbytes
import peft
import pytest
import torch

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.model import experts
from isotrain.preflight.prepare import prepare
from isotrain.testing import LAYOUTS, check_layouts
from isotrain_plugins.int8.experts import Int8Experts
from isotrain_plugins.nf4 import experts as nf4
from support.adapting import LORA, assert_follows_peft, new_adapter, tiny_meaning, train
from support.reference import load_model, plain_loop, read_metrics

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
IDS = torch.arange(3, 20)[None]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def mixture(folder, model_type):
    sizes = {"num_experts_per_tok": 2, "intermediate_size": 32, "initializer_range": 0.1}
    if model_type == "qwen3_moe":
        return tiny_meaning(folder, model_type, **sizes, num_experts=4, moe_intermediate_size=16)
    return tiny_meaning(folder, model_type, **sizes, num_local_experts=4)


def adapted(model, modules=ATTENTION):
    settings = {"target_parameters": STACKED, "rank_pattern": dict.fromkeys(STACKED, 2)}
    return new_adapter(model, target_modules=modules, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "layouts"),
    [
        ("qwen3_moe", (f"{ZERO_3} plugins.recompute.enabled=true", TENSOR)),
        ("gpt_oss", (PIPELINE, ZERO_2)),
    ],
)
def test_lora_follows_peft(model_type, layouts, tmp_path):
    meaning = mixture(tmp_path, model_type).but(lr=0.05)
    train(meaning.but(steps=2), tmp_path / "run", LORA, layouts[0])
    assert_follows_peft(train(meaning, tmp_path / "run", LORA, layouts[1]).dir, meaning, adapted)


@pytest.mark.slow
def test_the_experts_alone_are_adapted_and_then_trained_on(tmp_path):
    meaning = mixture(tmp_path, "mixtral").but(lr=0.05)
    first = train(meaning, tmp_path / "a", LORA, "plugins.lora.targets=[experts.*]").dir
    assert_follows_peft(first, meaning, lambda model: adapted(model, []))
    then = train(meaning.but(model=first / "model/adapter"), tmp_path / "b", LORA).dir
    opened = peft.PeftModel.from_pretrained
    assert_follows_peft(
        then, meaning, lambda model: opened(model, first / "model/adapter", is_trainable=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("rslora", [False, True])
def test_a_reader_that_knows_one_scale_for_all_modules_gets_the_same_model(rslora, tmp_path):
    meaning = mixture(tmp_path, "qwen3_moe").but(lr=0.05)
    folder = train(meaning, tmp_path / "run", LORA, f"plugins.lora.rslora={rslora}").dir / "model"
    adapted = peft.PeftModel.from_pretrained(load_model(meaning.model), folder / "adapter")
    layers = [layer for layer in adapted.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    assert {layer.r["default"] for layer in layers} == {2, 4}
    assert [layer.scaling["default"] for layer in layers] == pytest.approx(
        [4 if rslora else 2] * 12
    )
    torch.testing.assert_close(adapted(IDS).logits, load_model(folder)(IDS).logits)


def in_4_bits(weight):
    codes = bitsandbytes.functional.quantize_4bit(weight.flatten(), blocksize=64, quant_type="nf4")
    return bitsandbytes.functional.dequantize_4bit(*codes).view_as(weight)


def in_8_bits(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / scales).round() * scales


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "words", "rounded", "share"),
    [
        ("nf4", f"plugins.nf4.skip=[self_attn.*] {PIPELINE}", in_4_bits, 0.15),
        ("int8", f"plugins.int8.targets=[experts.*] {ZERO_3}", in_8_bits, 0.29),
    ],
)
def test_quantised_experts_train_as_their_rounded_weights_do(
    plugin, words, rounded, share, tmp_path
):
    meaning = mixture(tmp_path, "gpt_oss").but(lr=0.05)

    def prepare(model):
        for name, weight in model.named_parameters():
            if name.endswith(tuple(STACKED)):
                weight.data = rounded(weight.data.mT).mT.contiguous()  # gpt-oss holds them turned.
        adapted(model)

    run = train(meaning, tmp_path / "run", LORA, f"plugins.{plugin}.enabled=true", words)
    expected, lines = plain_loop(meaning, prepare), read_metrics(run.dir)
    assert [line["loss"] for line in lines] == pytest.approx(expected.losses, abs=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(expected.norms, rel=1e-3)
    report = run.summary["plugins"][plugin]
    assert report["converted"] == 4 and report["bytes"] < share * report["float_bytes"]


def test_experts_past_what_bitsandbytes_can_count_are_taken_in_parts(monkeypatch):
    monkeypatch.setattr(nf4, "_AT_ONCE", 128)
    weight, rows = torch.randn(3, 12, 16), torch.randn(3, 16)
    output = nf4.Nf4Experts(weight.shape, lambda: weight)(rows, torch.tensor([1, 2, 3]).int())
    torch.testing.assert_close(output, torch.einsum("eoi,ei->eo", in_4_bits(weight), rows))


@pytest.mark.parametrize(
    ("kind", "rounded"), [(nf4.Nf4Experts, in_4_bits), (Int8Experts, in_8_bits)]
)
def test_a_few_rows_decode_only_their_own_experts(kind, rounded, monkeypatch):
    weight, rows, decoded = torch.randn(6, 16, 16), torch.randn(3, 16, requires_grad=True), []

    def product(rows, ends, matrices, real=experts.grouped_product):
        decoded.append(len(matrices))
        return real(rows, ends, matrices)

    monkeypatch.setattr(experts, "grouped_product", product)
    output = kind(weight.shape, lambda: weight)(rows, torch.tensor([0, 2, 2, 2, 3, 3]).int())
    expected = torch.einsum("roi,ri->ro", rounded(weight)[[1, 1, 4]], rows)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), rows) for x in (output, expected))
    )
    assert decoded == [3, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("plugin", ["lora", "nf4", "int8"])
def test_on_a_gpu(plugin):
    words = ["model.config.model_type=mixtral", "model.config.num_key_value_heads=2", *LORA.split()]
    layout = f"model.config.intermediate_size=64 plugins.{plugin}.enabled=true"
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plugins.lora.dora=true", "cannot adapt stacked experts"),
        ("plugins.lora.expert_rank=2 plugins.lora.targets=[q_proj]", "no expert is adapted"),
        ("plugins.lora.targets=[up_proj]", "Their names end in .*gate_up_proj, down_proj"),
    ],
)
def test_what_cannot_work_is_refused(words, message, tmp_path):
    config = compose([*mixture(tmp_path, "mixtral").overrides(), *f"{LORA} {words}".split()])
    with pytest.raises(UserError, match=message):
        prepare(config, tmp_path / "run")
