"""An adapter loads as its card says, and then gives the merged model's logits."""

import re

import pytest
import torch
import transformers as hf

import isotrain
from isotrain.cli.main import main
from isotrain.model.tokenizer import byte_tokenizer
from support.corpus import save_records

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 259}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}
CLASSIFIER = hf.AutoModelForSequenceClassification
ODD_NAME = "c\n````\n'''"


@pytest.mark.parametrize(
    ("saved", "loader", "words"),
    [
        (hf.BertForMaskedLM, CLASSIFIER, "task=classify"),  # It stores no pooler.
        (hf.LlamaForSequenceClassification, CLASSIFIER, "task=classify run.export=adapter"),
        (
            hf.LlamaForCausalLM,
            hf.AutoModelForCausalLM,
            "model.config.rope_theta=3.0 model.add_tokens=[<new>] data.ignore_columns=[label]",
        ),
    ],
)
def test_it_gives_the_merged_models_logits(saved, loader, words, tmp_path, monkeypatch):
    saved(saved.config_class(**SIZES)).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    rows = [{"text": f"{name}<new>", "label": name} for name in ("a", "b", ODD_NAME)]
    job = [f"model.name={base}", f"data.train={save_records(tmp_path / 'rows.jsonl', rows)}"]
    job += ["plugins.lora.enabled=true", "train.steps=3", "optimizer.lr=0.02", *words.split()]
    run = isotrain.train([*job, f"run.dir={tmp_path / 'run'}"])
    assert main(["export", str(run.dir), str(tmp_path / "merged")]) == 0
    merged = loader.from_pretrained(tmp_path / "merged")

    monkeypatch.chdir(run.dir / "model")
    card = (run.dir / "model" / "README.md").read_text()
    exec(re.search(r"^````python\n(.*?)^````$", card, re.M | re.S)[1], loaded := {})
    ids = torch.tensor([[5, 6, merged.config.vocab_size - 1, 7, 256]])
    found = loaded["model"].eval()(input_ids=ids).logits
    torch.testing.assert_close(found, merged(ids).logits, atol=1e-5, rtol=1e-4)
    assert loaded["model"].config.id2label == merged.config.id2label
