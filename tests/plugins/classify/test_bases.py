"""What a classifier takes from its base and from its data, beside transformers' own results."""

import json

import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, Features, Value
from safetensors.torch import load_file

import isotrain
from isotrain import UserError
from support.corpus import save_records
from support.reference import read_metrics

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": len(WORDS), "initializer_range": 0.5}
SIZES |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def save_base(folder, kind=hf.BertForSequenceClassification, longest=512, **settings):
    torch.manual_seed(0)
    kind(kind.config_class(**SIZES | {"pad_token_id": 0} | settings)).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    hf.BertTokenizer(vocab=vocabulary, model_max_length=longest).save_pretrained(folder)
    return folder


def train(base, data, *words):
    if isinstance(data, list):
        data = save_records(base.parent / "rows.jsonl", data)
    job = [f"model.name={base}", f"data.train={data}", "task=classify", "train.steps=1"]
    return isotrain.train([*job, f"run.dir={base.parent / 'run'}", "optimizer.lr=0", *words])


@pytest.mark.parametrize(
    ("stored", "labels", "rows"),
    [
        (["spam", "ham"], ["ham", "spam"], [1, 0]),
        (["NEGATIVE", "neutral", "positive"], ["negative", "positive"], [0, 2]),
        (["b", "a"], ["a", "b", "c"], [1, 0, None]),
        (["b", "a"], ["x", "y"], [None, None]),
        (["spam", "ham"], ["0", "1"], [0, 1]),
    ],
)
def test_each_class_keeps_its_row_of_a_stored_head(stored, labels, rows, tmp_path):
    base = save_base(tmp_path / "base", id2label=dict(enumerate(stored)))
    run = train(base, [{"text": "a", "label": label} for label in labels])
    old, new = (
        load_file(folder / "model.safetensors")["classifier.weight"]
        for folder in (base, run.dir / "model")
    )
    found = [next((n for n, kept in enumerate(old) if kept.equal(row)), None) for row in new]
    assert found == rows


@pytest.mark.parametrize("columns", [("text", "text_pair"), ("premise", "hypothesis")])
def test_a_pair_is_framed_cut_and_typed_as_the_tokenizer_does_it(columns, tmp_path):
    pairs = [("a b", "c"), ("a b c d e f g h", "h g"), ("d", "a b c d e f g"), ("a " * 8, "b " * 7)]
    records = [dict(zip(columns, pair, strict=True), label=n % 2) for n, pair in enumerate(pairs)]
    run = train(base := save_base(tmp_path / "base"), records, "data.seq_len=10")
    texts = map(list, zip(*pairs, strict=True))
    options = {"max_length": 10, "truncation": True, "padding": True, "return_tensors": "pt"}
    inputs = hf.AutoTokenizer.from_pretrained(base)(*texts, **options)
    model = hf.AutoModelForSequenceClassification.from_pretrained(base)
    expected = model(**inputs, labels=torch.tensor([0, 1, 0, 1])).loss.item()
    assert inputs["token_type_ids"].any()
    assert read_metrics(run.dir)[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_long_text_is_cut_to_the_positions_that_roberta_can_use(tmp_path):
    kind = hf.RobertaForSequenceClassification
    base = save_base(tmp_path / "base", kind, 16, max_position_embeddings=18, pad_token_id=1)
    run = train(base, [{"text": "a " * 30, "label": 0}, {"text": "b", "label": 1}])
    assert read_metrics(run.dir)[0]["input_tokens"] == 16 + 3


@pytest.mark.parametrize("form", ["saved", "rows.parquet"])
def test_minus_one_in_a_class_label_is_no_class(form, tmp_path):
    features = Features(text=Value("string"), label=ClassLabel(names=["bad", "good"]))
    rows = Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]}, features)
    (rows.save_to_disk if form == "saved" else rows.to_parquet)(str(data := tmp_path / form))
    base = save_base(tmp_path / "base")
    with pytest.raises(UserError, match='row 2: "label" has no value'):
        train(base, data)
    model = train(base, data, "data.on_error=skip").dir / "model"
    assert json.loads((model / "config.json").read_text())["id2label"] == {"0": "0", "1": "1"}
