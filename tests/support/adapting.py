"""Short runs over quantised and adapted models, and what their tests read back."""

import dataclasses
import json

import peft
import pytest
import torch

import isotrain
from support.reference import Meaning, assert_follows, curve_of, load_model, plain_loop
from support.tiny import make_rows, save_model, save_rows

LORA = "plugins.lora.enabled=true plugins.lora.rank=4"


def tiny_meaning(folder, model_type="llama", **settings):
    """SGD, so that a wrongly scaled gradient shows in the weights."""
    data = save_rows(folder / "rows.jsonl", make_rows(16))
    model = save_model(folder / model_type, model_type, **settings)
    return Meaning(model, data, steps=4, optimizer="sgd", lr=0.5, clip=None)


def train(meaning, folder, *settings):
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *" ".join(settings).split()])


def weights_at_start(meaning):
    from safetensors.torch import load_file

    return load_file(meaning.model / "model.safetensors")


def assert_near(folder, other, meaning, share):
    """Losses agree, and gradient norms and the weights' movement agree to this share."""
    actual, expected = curve_of(folder), curve_of(other)
    assert actual.losses == pytest.approx(expected.losses, abs=share / 10)
    assert actual.norms == pytest.approx(expected.norms, rel=share)
    start = weights_at_start(meaning)
    moved = torch.cat([(expected.weights[name] - start[name]).flatten() for name in start])
    apart = torch.cat([(actual.weights[n] - expected.weights[n]).flatten() for n in start])
    assert apart.norm() < share * moved.norm()


def new_adapter(model, **settings):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    conv1d = model.config.model_type == "gpt2"
    wrapped = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=conv1d, **settings))
    for name, a in model.named_parameters():
        if "lora_A" in name:
            uniform = isotrain.seeded_uniform(a.shape, 0, name.removesuffix(".default.weight"))
            a.data = (2 * uniform - 1) / a.shape[1] ** 0.5
    return wrapped


def assert_follows_peft(folder, meaning, wrap):
    wrapped = []
    curve = plain_loop(meaning, lambda model: wrapped.append(wrap(model)))
    merged = wrapped[0].merge_and_unload().state_dict()
    assert_follows(folder, dataclasses.replace(curve, weights=merged))
    adapted = peft.PeftModel.from_pretrained(load_model(meaning.model), folder / "model/adapter")
    ids = torch.arange(3, 20)[None]
    logits = load_model(folder / "model")(ids).logits
    torch.testing.assert_close(adapted(ids).logits, logits, atol=1e-5, rtol=0)


def command(capsys, *words):
    """Runs `isotrain WORDS --json` here, and returns the lines that it prints."""
    from isotrain.cli.main import main

    capsys.readouterr()
    status = main([*map(str, words), "--json"])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return [json.loads(line) for line in printed.out.splitlines()]


def refusal(capsys, *words):
    from isotrain.cli.main import main

    capsys.readouterr()
    assert main(list(map(str, words))) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    return printed.err
