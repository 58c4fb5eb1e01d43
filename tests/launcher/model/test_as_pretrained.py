"""A run starts from the model that `from_pretrained` gives, and hands back the same kind."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from isotrain import UserError
from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import describe
from isotrain.model.identity import weights_digest
from isotrain.model.tokenizer import CHATML, byte_tokenizer
from isotrain.model.weights import InitialWeights
from support.adapting import LORA, command, refusal, tiny_meaning, train
from support.reference import assert_follows, load_model, mean_loss, plain_loop, read_metrics
from support.tiny import make_rows, save_model

TEXT = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 28}
VISION |= {"num_attention_heads": 2, "patch_size": 14}
MULTIMODAL = {
    "gemma3": ({}, VISION),
    "mistral3": ({"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 16}),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 2},
        VISION | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "qwen3_5": (
        {"layer_types": ["full_attention"] * 2, "head_dim": 256},
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    ),
}


def edit(path, drop=(), **values):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | values))


def notes(folder):
    return " ".join(InitialWeights(describe(ModelConfig(name=str(folder))), 0).check())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "cluster.devices=2 parallel.pipeline=2"])
def test_a_stored_output_layer_is_used_though_the_config_says_tied(tmp_path, layout):
    meaning, run = tiny_meaning(tmp_path, tie_word_embeddings=False), tmp_path / "run"
    edit(meaning.model / "config.json", tie_word_embeddings=True)
    train(meaning.but(steps=2), run, layout)
    assert_follows(train(meaning, run).dir, plain_loop(meaning))
    assert json.loads((run / "model/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.hub
def test_flan_t5_keeps_its_own_output_layer():
    weights = InitialWeights(describe(ModelConfig(name="google/flan-t5-small")), 0)
    assert weights.untied_in_files() == ["lm_head.weight"]


def test_what_a_folder_holds_is_used_or_named(tmp_path):
    folder = save_model(tmp_path / "base")
    assert notes(folder) == ""
    weights = load_file(folder / "model.safetensors") | {"value_head.weight": torch.ones(1)}
    save_file(weights, folder / "other.safetensors")
    edit(folder / "config.json", transformers_weights="other.safetensors")
    assert "value_head.weight is stored, but no part of LlamaForCausalLM" in notes(folder)


def save_as_wrapped(folder):
    """As a model is saved by mistake while PEFT's layers are still in it."""
    stored = load_file(folder / "model.safetensors")
    renamed = {key.replace("q_proj.", "q_proj.base_layer."): stored[key] for key in stored}
    save_file(renamed, folder / "model.safetensors")


def test_only_what_an_override_adds_to_the_layers_may_start_at_random(tmp_path):
    def check(**config):
        options = ModelConfig(name=str(folder), config=config)
        InitialWeights(describe(options), 0).check_complete()

    folder = save_model(tmp_path / "base")
    check(attention_bias=True)
    save_as_wrapped(folder)
    for config in ({}, {"attention_bias": True}):
        with pytest.raises(UserError, match=r"q_proj.weight, are missing .* holds .*base_layer"):
            check(**config)


@pytest.mark.slow
def test_a_model_that_lacks_a_part_of_its_layers_is_not_trained(tmp_path):
    meaning = tiny_meaning(tmp_path)
    save_as_wrapped(meaning.model)
    with pytest.raises(UserError, match="are missing from"):
        train(meaning, tmp_path / "run")


@pytest.mark.slow
def test_weights_with_an_adapter_beside_them_are_refused_as_ambiguous(tmp_path):
    meaning = tiny_meaning(tmp_path)
    (meaning.model / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="holds both weights and an adapter"):
        train(meaning, tmp_path / "run")
    assert train(meaning, tmp_path / "run", "model.ignore_adapter=true").summary["steps"] == 4


RECURRENT = """
import torch
from transformers import LlamaForCausalLM


class Recurrent(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.gru = torch.nn.GRU(32, 32, batch_first=True)
        self.model.norm.register_forward_hook(lambda _, __, output: self.gru(output)[0])
"""


@pytest.mark.slow
def test_a_model_with_a_recurrent_layer_loads_and_trains(tmp_path):
    meaning = tiny_meaning(tmp_path)
    (meaning.model / "recurrent.py").write_text(RECURRENT)
    edit(meaning.model / "config.json", auto_map={"AutoModelForCausalLM": "recurrent.Recurrent"})
    gru = torch.nn.GRU(32, 32, batch_first=True)
    weights = load_file(path := meaning.model / "model.safetensors")
    save_file(weights | gru.state_dict(prefix="gru."), path)

    def add_gru(model):
        model.gru = gru
        model.model.norm.register_forward_hook(lambda _, __, output: gru(output)[0])

    run = train(meaning, tmp_path / "run", "model.trust_remote_code=true").dir
    expected = plain_loop(meaning.but(model=save_model(tmp_path / "without")), add_gru)
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx(expected.losses, abs=1e-4)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize("older", [False, True], ids=["new file", "old file"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_the_scaling_takes_effect_and_keeps_theta(tmp_path, older, key):
    stored = LLAMA3 | {"original_max_position_embeddings": 64}
    folder = save_model(tmp_path, rope_parameters=stored | {"rope_theta": 1e6})
    if older:
        edit(folder / "config.json", ["rope_parameters"], rope_theta=1e6, rope_scaling=stored)

    def rope(**overrides):
        return describe(ModelConfig(name=str(folder), config=overrides)).config.rope_parameters

    assert rope(**{key: LINEAR}) == LINEAR | {"rope_theta": 1e6}
    assert rope(**{key: {"factor": 16.0}}) == stored | {"rope_theta": 1e6, "factor": 16.0}
    assert rope(rope_theta=5.0) == stored | {"rope_theta": 5.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", "cluster.devices=2 parallel.zero=3"),
        ("mistral3", "cluster.devices=2 parallel.pipeline=2"),
        ("llama4", LORA),
        ("qwen3_5", ""),
    ],
)
def test_a_text_job_keeps_the_tower_the_class_and_the_processor(tmp_path, family, settings):
    (text, vision), base = MULTIMODAL[family], tmp_path / "base"
    config = hf.AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(vision))
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    meaning = tiny_meaning(tmp_path).but(model=base, steps=2)
    run = train(meaning, tmp_path / "run", settings).dir

    expected = mean_loss(model, make_rows(16)[: meaning.global_batch])[0].item()
    assert read_metrics(run)[0]["loss"] == pytest.approx(expected, abs=1e-4)
    stored = json.loads((run / "model/config.json").read_text())
    assert stored["architectures"] == [type(model).__name__]
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run / "model"))
    assert before.keys() == after.keys()
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved and all("language_model" in name or "lm_head" in name for name in moved)
    for name in ("preprocessor_config.json", "chat_template.json"):
        assert (run / "model" / name).read_text() == (base / name).read_text()
    assert hf.AutoTokenizer.from_pretrained(run / "model").chat_template == CHATML


def test_a_setting_of_the_language_model_is_refused_at_the_top_level(tmp_path):
    hf.Gemma3Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"Did you mean model\.config\.text_config\.hidden_size"):
        describe(ModelConfig(name=str(tmp_path), config={"hidden_size": 8}))


def test_a_model_that_cannot_be_trained_is_refused_for_what_it_is(tmp_path):
    hf.CLIPConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="clip model, for which transformers has no class"):
        describe(ModelConfig(name=str(tmp_path)))


def test_the_digest_sees_every_byte(tmp_path):
    path, options = tmp_path / "model.safetensors", ModelConfig(name=str(tmp_path))
    content = bytearray(2**24)
    path.write_bytes(content)
    before = weights_digest(options)
    content[5000] = 1
    path.write_bytes(content)
    assert weights_digest(options) != before


@pytest.mark.slow
def test_an_adapter_is_not_put_on_another_architecture(tmp_path, capsys):
    meaning = tiny_meaning(tmp_path, vocab_size=259).but(steps=1)
    run = train(meaning, tmp_path / "run", LORA, "model.tokenizer=bytes data.eval=0.2").dir
    save_model(meaning.model, "qwen3", vocab_size=259)
    for use in (["export", run, tmp_path / "out"], ["eval", run], ["generate", run, "--prompt=a"]):
        assert "is no longer the model" in refusal(capsys, *use)


@pytest.mark.slow
def test_a_decoder_whose_own_loss_does_not_shift_still_learns_the_next_token(tmp_path, capsys):
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "dropout": 0.0}
    config = hf.BartConfig(vocab_size=97, decoder_ffn_dim=48, **sizes)
    hf.BartForCausalLM(config).save_pretrained(tmp_path / "bart")
    meaning = tiny_meaning(tmp_path).but(model=tmp_path / "bart", steps=2, weight_decay=0.0)
    expected = plain_loop(meaning)
    for loss in ("chunked", "model"):
        run = train(meaning, tmp_path / loss, f"train.loss={loss}").dir
        assert_follows(run, expected)
    (found,) = command(capsys, "eval", run, f"data.eval={meaning.data}")
    held_out, _ = mean_loss(load_model(run / "model"), make_rows(16))
    assert found["eval_loss"] == pytest.approx(held_out.item(), abs=1e-4)
