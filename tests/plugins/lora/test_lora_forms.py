"""Each form of LoRA follows PEFT, resumes on another layout, and merges to the adapter's logits."""

import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

import isotrain
from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.preflight.prepare import prepare
from isotrain.testing import LAYOUTS, check_layouts
from support.adapting import LORA, assert_follows_peft, new_adapter, refusal, tiny_meaning, train
from support.reference import load_model, read_metrics
from support.tiny import save_model, save_rows

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
ON = "plugins.lora.enabled=true"


WHOLE = ["embed_tokens", "lm_head", "input_layernorm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "settings", "layouts"),
    [
        ({}, "dora=true rslora=true", {"use_dora": True, "use_rslora": True}, (ZERO_3, PIPELINE)),
        ({"model_type": "gpt2"}, "dora=true", {"use_dora": True}, ("", ZERO_2)),
        (
            {"tie_word_embeddings": False},
            f"also_train=[{','.join(WHOLE)}] rslora=true",
            {"modules_to_save": WHOLE, "use_rslora": True},
            (TENSOR, ZERO_3),
        ),
        (
            {"tie_word_embeddings": True},
            "also_train=[embed_tokens]",
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            (PIPELINE, ""),
        ),
    ],
    ids=["dora", "dora on gpt2", "whole modules", "a tied module"],
)
def test_a_form_follows_peft(model, options, settings, layouts, tmp_path):
    meaning = tiny_meaning(tmp_path, **model)
    words = [LORA, *(f"plugins.lora.{option}" for option in options.split())]
    train(meaning.but(steps=2), tmp_path / "run", *words, layouts[0])
    folder = train(meaning, tmp_path / "run", *words, layouts[1]).dir
    assert_follows_peft(folder, meaning, lambda model: new_adapter(model, **settings))


@pytest.mark.slow
def test_a_module_that_trains_whole_is_not_quantised():
    whole = [ON, "plugins.lora.also_train=[layers.1.mlp]"]
    for plugin in ("int8", "nf4"):
        run = isotrain.testing.tiny_run(*whole, f"plugins.{plugin}.enabled=true")
        assert run.summary["plugins"][plugin]["converted"] == 2 * 7 - 3
    assert check_layouts(*whole, "plugins.int8.enabled=true", layouts=[ZERO_3])[ZERO_3] == "matches"


def save_adapter(folder, base, **settings):
    wrapped = new_adapter(load_model(base), **settings)
    torch.manual_seed(0)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ({"use_dora": True, "target_modules": ["q_proj", "absent"]}, (ZERO_3, "")),
        (
            {"modules_to_save": WHOLE, "r": 2, "target_modules": r".*1\.mlp.*proj"},
            (TENSOR, PIPELINE),
        ),
    ],
)
def test_a_run_goes_on_from_pefts_adapter(settings, layouts, tmp_path):
    meaning = tiny_meaning(tmp_path, tie_word_embeddings=False)
    adapter = save_adapter(tmp_path / "adapter", meaning.model, **settings)
    train(meaning.but(steps=2), tmp_path / "run", ON, f"plugins.lora.adapter={adapter}", layouts[0])
    folder = train(meaning.but(model=adapter), tmp_path / "run", ON, layouts[1]).dir
    opened = peft.PeftModel.from_pretrained
    assert_follows_peft(folder, meaning, lambda model: opened(model, adapter, is_trainable=True))
    shutil.rmtree(adapter)
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("whole", ["[]", "[lm_head]"])
def test_the_adapter_alone_loads_with_its_tokenizer_and_trains_on(whole, tmp_path, capsys):
    base = save_model(tmp_path / "base", vocab_size=259, tie_word_embeddings=True)
    rows = [{"prompt": prompt, "completion": "<new>"} for prompt in ("a", "bc", "def", "ghij")]
    data = save_rows(tmp_path / "rows.jsonl", rows)
    words = f"{ON} data.train={data} data.eval={data} train.steps=3 optimizer.lr=0.02".split()
    first = [f"model.name={base}", "model.tokenizer=bytes", "model.add_tokens=[<new>]"]
    first += [f"plugins.lora.also_train={whole}", "run.export=adapter", f"run.dir={tmp_path}/a"]
    folder = isotrain.train([*words, *first]).dir
    assert [path.name for path in folder.glob("model/**/*.safetensors")] == [
        "adapter_model.safetensors"
    ]

    assert main(["export", str(folder), str(tmp_path / "merged")]) == 0
    assert main(["export", str(folder), str(tmp_path / "alone"), "--adapter"]) == 0
    for alone in (folder / "model", tmp_path / "alone", tmp_path / "merged/adapter"):
        ids = torch.tensor([AutoTokenizer.from_pretrained(alone)("bc<new>").input_ids])
        logits = peft.AutoPeftModelForCausalLM.from_pretrained(alone)(ids).logits
        torch.testing.assert_close(logits, load_model(tmp_path / "merged")(ids).logits)

    then = isotrain.train([*words, f"model.name={folder}/model", f"run.dir={tmp_path}/b"]).dir
    reached = read_metrics(folder)[-1]["eval_loss"]
    assert read_metrics(then)[0]["loss"] == pytest.approx(reached, abs=1e-5)
    shutil.rmtree(folder / "checkpoints")
    assert "is an adapter. Load it with PEFT" in refusal(capsys, "eval", folder)


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({}, "plugins.lora.rank=8", "rank=8 contradicts the adapter in .*, which has 4"),
        ({"rank_pattern": {"q_proj": 2}}, "", "which has rank_pattern="),
        ({"init_lora_weights": "pissa"}, "", "which has init_lora_weights=pissa"),
        ({"use_dora": True}, TENSOR, "needs each weight whole and in float, which parallel.tensor"),
        ({"use_dora": True}, "plugins.nf4.enabled=true", "which plugins.nf4 does not"),
        ({}, "plugins.lora.enabled=false", "is an adapter. Train with plugins.lora.enabled=true"),
        ({"modules_to_save": ["embed_tokens"]}, "", r"Set model.untie=\[lm_head.weight\]"),
        ({"bias": "all"}, "", "holds .*bias, for which this run has no place"),
        ({}, "model.pretrained=false model.config.intermediate_size=8", "does not fit this"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_does_not_fit_is_refused_before_launch(settings, words, message, tmp_path):
    meaning = tiny_meaning(tmp_path, tie_word_embeddings=True, mlp_bias=True)
    adapter = save_adapter(tmp_path / "adapter", meaning.model, **settings)
    with pytest.raises(UserError, match=message):
        config = compose([*meaning.but(model=adapter).overrides(), ON, *words.split()])
        prepare(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run.export=adapter", "the run must have one. Train with plugins.lora.enabled=true"),
        (f"{ON} plugins.lora.adapter=absent", "adapter=absent is not a folder"),
        (f"{ON} plugins.lora.also_train=[act_fn]", "matches no module that has weights"),
        (f"{ON} plugins.lora.also_train=[mlp] model.freeze=[up_proj]", "matches a frozen part"),
    ],
)
def test_options_that_cannot_work_are_refused(words, message, tmp_path, capsys):
    assert message in refusal(capsys, "train", f"run.dir={tmp_path}", *words.split())
