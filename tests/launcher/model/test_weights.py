import pytest
import torch
from transformers import AutoModelForCausalLM

from isotrain import UserError, seeded_normal, seeded_uniform
from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import describe
from isotrain.model.skeleton import build_skeleton
from isotrain.model.weights import InitialWeights
from support.reference import load_model
from support.tiny import save_model


def initial(folder, seed=0, **options):
    description = describe(ModelConfig(name=str(folder), **options))
    weights = InitialWeights(description, seed)
    weights.check()
    return {name: weights.value(name) for name, _ in build_skeleton(description).named_parameters()}


def test_golden_values():
    """Stored runs depend on these. They never change."""
    assert seeded_normal([3], 0, "lm_head.weight").tolist() == pytest.approx(
        [-1.4704736471176147, -0.4209274649620056, 1.6282817125320435], abs=1e-7
    )
    assert seeded_uniform([3], 1, "a").tolist() == [
        0.3052210807800293,
        0.08202219009399414,
        0.46444565057754517,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "t5", "mixtral", "gemma2"])
def test_weights_are_read_as_transformers_reads_them_or_drawn_as_it_draws_them(
    tmp_path, model_type
):
    expected = dict(load_model(save_model(tmp_path, model_type)).named_parameters())
    torch.testing.assert_close(initial(tmp_path), expected, atol=0, rtol=0)
    for name, drawn in initial(tmp_path, pretrained=False).items():
        if expected[name].std() == 0:
            assert torch.equal(drawn, expected[name]), name
        else:
            assert drawn.std() == pytest.approx(expected[name].std().item(), rel=0.25), name


def test_sharded_and_older_files_are_read(tmp_path):
    model = load_model(save_model(tmp_path / "whole", tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    model.config.save_pretrained(tmp_path / "old")
    torch.save(model.model.state_dict(), tmp_path / "old" / "pytorch_model.bin")
    for folder in ("shards", "old"):
        torch.testing.assert_close(initial(tmp_path / folder), dict(model.named_parameters()))


def test_a_weight_depends_on_the_seed_and_its_name_alone(tmp_path):
    save_model(tmp_path)
    two, other = initial(tmp_path, pretrained=False), initial(tmp_path, 1, pretrained=False)
    three = initial(tmp_path, pretrained=False, config={"num_hidden_layers": 3})
    assert all(torch.equal(three[name], value) for name, value in two.items())
    up = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(two[up], other[up])
    assert not torch.equal(two[up], two[up.replace("0", "1")])
    assert not two["model.embed_tokens.weight"][0].any(), "the padding row starts at zero"


def test_new_tokens_start_near_the_mean_of_the_old(tmp_path):
    old = initial(save_model(tmp_path))["lm_head.weight"]
    new = initial(tmp_path, config={"vocab_size": len(old) + 2})["lm_head.weight"]
    assert torch.equal(new[:-2], old) and not torch.equal(new[-1], new[-2])
    torch.testing.assert_close(new[-1], old.mean(0), atol=1e-3, rtol=0)


def test_overrides_reach_what_the_config_derives():
    sizes = {"model_type": "llama", "hidden_size": 48, "num_attention_heads": 4}
    config = describe(ModelConfig(pretrained=False, config=sizes)).config
    assert (config.head_dim, config.num_key_value_heads, config.vocab_size) == (12, 4, 259)


def test_a_skeleton_has_no_weights_and_exact_rotary_frequencies(tmp_path):
    skeleton = build_skeleton(describe(ModelConfig(name=str(save_model(tmp_path)))), torch.bfloat16)
    assert all(p.is_meta and p.dtype == torch.bfloat16 for p in skeleton.parameters())
    fresh = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(skeleton.model.rotary_emb.inv_freq, fresh.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"config": {"intermediate_size": 8}}, r"is \[72, 32\].*needs \[8, 32\]"),
        ({"config": {"model_type": "gpt2"}}, "contradicts"),
        ({"config": {"hidden_size": "wide"}}, "hidden_size"),
        ({"attention": "fast"}, "model.attention"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        initial(save_model(tmp_path), **options)


def test_a_skeleton_may_be_far_larger_than_the_memory():
    sizes = {"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 8192}
    skeleton = build_skeleton(describe(ModelConfig(pretrained=False, config=sizes)))
    assert sum(parameter.numel() for parameter in skeleton.parameters()) > 1e12


def test_missing_and_damaged_files_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"not a folder with a config\.json"):
        initial(tmp_path / "absent")
    file = save_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match="is damaged"):
        initial(tmp_path)
    file.unlink()
    with pytest.raises(UserError, match="has no weights"):
        initial(tmp_path)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_published_weights_are_read_as_transformers_reads_them(name):
    torch.testing.assert_close(
        initial(name), dict(load_model(name).named_parameters()), atol=0, rtol=0
    )
