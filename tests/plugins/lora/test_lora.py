"""LoRA follows PEFT in a plain loop, in every layout, and leaves an adapter and a merged model."""

import dataclasses

import peft
import pytest
import torch
from transformers import AutoTokenizer

import isotrain
from isotrain.training.stored_model import trained_model
from support.adapting import LORA, command, refusal, tiny_meaning, train
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, load_model, plain_loop
from support.tiny import save_model, save_rows


def with_peft(meaning, targets="all-linear"):
    """The plain loop on PEFT's own wrapper, from the same A, with the weights merged."""
    wrapped = []

    def wrap(model):
        conv1d = model.config.model_type == "gpt2"
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, fan_in_fan_out=conv1d)
        wrapped.append(peft.get_peft_model(model, config))
        for name, a in model.named_parameters():
            if "lora_A" in name:
                uniform = isotrain.seeded_uniform(a.shape, 0, name.removesuffix(".default.weight"))
                a.data = (2 * uniform - 1) / a.shape[1] ** 0.5

    curve = plain_loop(meaning, wrap)
    return dataclasses.replace(curve, weights=wrapped[0].merge_and_unload().state_dict())


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    return tiny_meaning(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def resumed(meaning, tmp_path_factory):
    """Half on two ranks under ZeRO-3 with recompute, and the rest on a pipeline."""
    folder = tmp_path_factory.mktemp("run")
    recompute = "plugins.recompute.enabled=true plugins.recompute.scope=layer"
    train(meaning.but(steps=2), folder, LORA, "cluster.devices=2 parallel.zero=3", recompute)
    return train(meaning, folder, LORA, "cluster.devices=2 parallel.pipeline=2")


@pytest.mark.slow
def test_a_run_resumed_on_another_layout_follows_peft(meaning, resumed):
    assert_follows(resumed.dir, with_peft(meaning))
    widths = 2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 72)
    assert resumed.summary["plugins"]["lora"]["trained_parameters"] == 2 * 4 * widths


@pytest.mark.slow
def test_peft_loads_the_adapter_and_it_gives_the_merged_models_logits(meaning, resumed):
    ids = torch.arange(3, 20)[None]
    merged = load_model(resumed.dir / "model")(ids).logits
    assert (merged - load_model(meaning.model)(ids).logits).abs().max() > 1e-3
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(resumed.dir / "model" / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_adapter_can_be_turned_off_but_not_reshaped(meaning, resumed, capsys):
    words = ("eval", resumed.dir, f"data.eval={meaning.data}")
    (adapted,), (base,) = (
        command(capsys, *words, f"plugins.lora.enabled={on}") for on in ("true", "false")
    )
    assert adapted["eval_loss"] < base["eval_loss"]
    assert "trained with plugins.lora.rank=4" in refusal(capsys, *words, "plugins.lora.rank=8")


@pytest.mark.slow
def test_gpt2_with_chosen_targets_under_zero_2(tmp_path):
    meaning = tiny_meaning(tmp_path, "gpt2").but(optimizer="adamw", lr=1e-2)
    layout = "cluster.devices=2 parallel.zero=2 plugins.lora.targets=[c_attn,mlp.c_p*]"
    folder = train(meaning, tmp_path / "run", LORA, layout).dir
    assert_follows(folder, with_peft(meaning, ["c_attn", "mlp.c_proj"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "layout"),
    [(True, "cluster.devices=2 parallel.zero=3"), (False, "cluster.devices=2 parallel.tensor=2")],
)
def test_added_tokens_are_learnt_and_exported(tmp_path, capsys, tied, layout):
    base = save_model(
        tmp_path / "base", vocab_size=259, tie_word_embeddings=tied, initializer_range=0.1
    )
    rows = [{"prompt": prompt, "completion": "<new>"} for prompt in ("a", "bc", "def", "ghij")]
    settings = f"""model.name={base} model.tokenizer=bytes model.add_tokens=[<new>] {LORA} {layout}
        data.train={save_rows(tmp_path / "rows.jsonl", rows)} train.steps=20 train.global_batch=4
        optimizer.lr=0.02 optimizer.weight_decay=0.1 schedule=constant run.dir={tmp_path / "run"}"""
    folder = isotrain.train(settings.split()).dir

    merged, tokenizer = (
        load_model(folder / "model"),
        AutoTokenizer.from_pretrained(folder / "model"),
    )
    ids = torch.tensor([tokenizer("bc<new>").input_ids])
    logits = merged(ids).logits
    assert logits[0, -2].argmax() == ids[0, -1] == 259
    torch.testing.assert_close(trained_model(folder).model(ids).logits, logits, atol=1e-4, rtol=0)
    assert command(capsys, "generate", folder, "--prompt", "bc")[0]["text"].startswith("<new>")

    original = load_model(base)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(merged, layer)().weight[:259], getattr(original, layer)().weight)
    original.resize_token_embeddings(260)
    adapted = peft.PeftModel.from_pretrained(original, folder / "model" / "adapter")
    torch.testing.assert_close(adapted(ids).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("plugins.lora.targets=[q_prj]", "'q_prj' matches no linear layer.*q_proj, k_proj"),
        ("plugins.int8.enabled=true plugins.int8.mode=train", "Use plugins.int8.mode=frozen"),
    ],
)
def test_refusals(meaning, tmp_path, settings, message):
    with pytest.raises(isotrain.UserError, match=message):
        train(meaning, tmp_path, LORA, settings)


@pytest.mark.slow
def test_adapting_does_not_wait_for_bitsandbytes_to_import(meaning, tmp_path):
    body = """
        import sys

        @hookimpl
        def export_model():
            assert "peft" in sys.modules and "bitsandbytes" not in sys.modules

        @hookimpl
        def report():
            return {"imported": "bitsandbytes" in sys.modules}
    """
    spy = local_plugin(tmp_path, "spy", body, mark="MEANING")
    _, summary = train(meaning.but(steps=1), tmp_path / "run", LORA, *spy)
    assert summary["plugins"]["spy"] == {"imported": False}


@pytest.mark.gpu
@pytest.mark.hub
def test_a_real_model_goes_from_two_gpus_to_one_and_follows_peft(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["Name a colour. Blue.", "Count to three. One, two, three.", "Say hello. Hello!"] * 2
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in AutoTokenizer.from_pretrained(name)(texts).input_ids
    ]
    meaning = Meaning(name, save_rows(tmp_path / "rows.jsonl", rows), 2, 3, "sgd", lr=0.01)
    job = f"{LORA} train.precision=fp32"
    train(meaning.but(steps=1), tmp_path / "run", job, "cluster.devices=2")
    assert_follows(train(meaning, tmp_path / "run", job).dir, with_peft(meaning))
