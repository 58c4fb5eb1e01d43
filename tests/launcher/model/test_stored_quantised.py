"""A base that is stored quantised starts from the floats that transformers makes of it."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from isotrain import UserError
from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import describe
from isotrain.model.weights import InitialWeights
from support.adapting import LORA, tiny_meaning, train
from support.reference import assert_follows, plain_loop, read_metrics
from support.tiny import save_model

# With AVX-512, bitsandbytes itself misreads a matrix whose rows are not whole blocks of 64.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}


def weights_of(folder):
    return InitialWeights(describe(ModelConfig(name=str(folder))), 0)


def assert_reads_as(folder, expected):
    weights = weights_of(folder)
    (note,) = weights.check()
    assert "is read as floats" in note
    for name, value in expected.named_parameters():
        torch.testing.assert_close(weights.value(name), value.float(), atol=1e-7, rtol=0, msg=name)


def by_bitsandbytes(source, folder, **settings):
    config = hf.BitsAndBytesConfig(**settings)
    load = hf.AutoModelForCausalLM.from_pretrained
    load(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return load(folder, device_map="cpu").dequantize(torch.float32)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [NF4, {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}],
)
def test_bitsandbytes(settings, tmp_path):
    expected = by_bitsandbytes(save_model(tmp_path / "float", **SIZES), tmp_path / "a", **settings)
    assert_reads_as(tmp_path / "a", expected)


@pytest.mark.slow
def test_gpt2s_layers_are_turned_back(tmp_path):
    source = save_model(tmp_path / "float", "gpt2")
    by_bitsandbytes(source, tmp_path / "a", **NF4)
    weights = weights_of(tmp_path / "a")
    for name, value in load_file(source / "model.safetensors").items():
        assert (weights.value(name) - value).norm() <= 0.12 * value.norm(), name


def rewrite(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_fp8(folder, block):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        grid = [-(-size // block) for size in tensors[name].shape]
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(grid)) / 1000
        tensors[name] = (1000 * tensors[name]).to(torch.float8_e4m3fn)
    rewrite(folder, tensors, quant_method="fp8", weight_block_size=[block, block])
    return tensors


def dequantised(folder, kind):
    settings = kind(dequantize=True)
    load = hf.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=settings, dtype=torch.float32)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_fp8(model_type, tmp_path):
    experts = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    in_fp8(
        save_model(tmp_path, model_type, **SIZES, **({} if model_type == "llama" else experts)), 16
    )
    assert_reads_as(tmp_path, dequantised(tmp_path, hf.FineGrainedFP8Config))


def test_fp8_with_a_last_block_that_is_not_whole(tmp_path):
    tensors, name = in_fp8(save_model(tmp_path, **SIZES), 48), "model.layers.0.mlp.up_proj.weight"
    scales = tensors[f"{name}_scale_inv"].repeat_interleave(48, 0).repeat_interleave(48, 1)
    assert weights_of(tmp_path).value(name).equal(tensors[name].float() * scales[:64, :64])


def test_mxfp4(tmp_path):
    folder = save_model(tmp_path, "gpt_oss", **SIZES, num_local_experts=3, num_experts_per_tok=2)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 123, shape, dtype=torch.uint8)
    rewrite(folder, tensors, quant_method="mxfp4")
    assert_reads_as(folder, dequantised(folder, hf.Mxfp4Config))


@pytest.mark.slow
def test_a_run_follows_the_plain_loop_and_its_result_is_in_float(tmp_path):
    meaning = tiny_meaning(tmp_path, **SIZES)
    floats = by_bitsandbytes(meaning.model, tmp_path / "nf4", **NF4)
    save_file(floats.state_dict(), meaning.model / "model.safetensors", {"format": "pt"})
    stored = meaning.but(model=tmp_path / "nf4")
    train(stored.but(steps=2), tmp_path / "run", "cluster.devices=2 parallel.zero=3")
    folder = train(stored, tmp_path / "run", "cluster.devices=2 parallel.tensor=2").dir
    assert_follows(folder, plain_loop(meaning))
    assert "quantization_config" not in (folder / "model/config.json").read_text()
    small = train(stored, tmp_path / "qlora", LORA, "plugins.nf4.enabled=true").dir
    first = [read_metrics(at)[0] for at in (folder, small)]
    assert first[1]["loss"] == pytest.approx(first[0]["loss"], abs=1e-4)


def test_another_format_and_codes_without_scales_are_refused(tmp_path):
    tensors = in_fp8(save_model(tmp_path, **SIZES), 16)
    rewrite(tmp_path, tensors, quant_method="gptq", bits=4)
    with pytest.raises(UserError, match="quantised by gptq, and Isotrain reads bitsandbytes, mx"):
        weights_of(tmp_path)
    rewrite(tmp_path, {k.removesuffix("_inv"): v for k, v in tensors.items()}, quant_method="fp8")
    with pytest.raises(UserError, match=r"_proj\.weight is stored in 8 bits, without the scales"):
        weights_of(tmp_path).check()
