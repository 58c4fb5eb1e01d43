"""The data layer's promises that only a real run can show."""

import json
import math

import pytest
from transformers import AutoTokenizer

import isotrain
from support import tiny
from support.corpus import PROSE, all_rows, chat, prepared, save_records, tokenizer_of
from support.reference import Meaning, assert_follows, curve_of, load_model, plain_loop

SENTENCES = [" ".join(PROSE.split()[start : start + 2 + start % 5]) for start in range(0, 66, 3)]


def train(folder, *overrides):
    return isotrain.train([*overrides, f"run.dir={folder}", "run.tensorboard=false"]).dir


def save_model(folder, model_type, kind):
    tokenizer = tokenizer_of(kind)
    tiny.save_model(folder, model_type, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("t5"), "t5", "t5")


@pytest.mark.slow
def test_seq2seq_from_text_follows_the_plain_loop(t5, tmp_path):
    pairs = list(zip(SENTENCES[:11], SENTENCES[11:], strict=True))
    rows = [dict(tokenizer_of("t5")(source, text_target=target)) for source, target in pairs]
    meaning = Meaning(t5, tiny.save_rows(tmp_path / "ids.jsonl", rows))
    text = save_records(tmp_path / "a.jsonl", [{"source": s, "target": t} for s, t in pairs])
    run = train(tmp_path / "run", *meaning.but(data=text).overrides(), "cluster.devices=2")
    assert_follows(run, plain_loop(meaning))


@pytest.mark.slow
def test_span_corruption_follows_the_plain_loop_on_1_and_3_ranks(t5, tmp_path):
    text = tmp_path / "a.txt"
    text.write_text(PROSE[:700], encoding="utf-8")
    rows = prepared(text, "t5", seq_len=48).train
    # Each epoch has its own noise, so the reference gets three epochs written out, a step each.
    epochs = [
        {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
        for epoch in range(3)
        for row in all_rows(rows, epoch)
    ]
    meaning = Meaning(t5, tiny.save_rows(tmp_path / "ids.jsonl", epochs), 3, global_batch=len(rows))
    expected = plain_loop(meaning)
    for ranks in (1, 3):
        options = (*meaning.but(data=text).overrides(), "data.seq_len=48")
        assert_follows(train(tmp_path / str(ranks), *options, f"cluster.devices={ranks}"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "attention"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_packed_rows_train_as_their_examples_do_alone(tmp_path, model_type, attention):
    model = tiny.save_model(tmp_path / "model", model_type)
    rows = tiny.save_rows(tmp_path / "a.jsonl", tiny.make_rows(13))
    meaning = Meaning(model, rows, steps=3, global_batch=13)
    packing = ("data.pack=true", "data.seq_len=64", f"model.attention={attention}")
    run = train(tmp_path / "run", *meaning.overrides(), *packing)
    assert len(prepared(rows, None, pack=True, seq_len=64).train) < 5
    assert_follows(run, plain_loop(meaning))


def test_a_batch_with_no_label_gives_no_nan(tmp_path):
    rows = tiny.make_rows(6)
    for row in rows[2:4]:
        row["labels"] = [-100] * len(row["labels"])
    model, path = tiny.save_model(tmp_path / "model"), tiny.save_rows(tmp_path / "a.jsonl", rows)
    meaning = Meaning(model, path, steps=3, global_batch=2)
    curve = curve_of(train(tmp_path / "run", *meaning.overrides()))
    assert curve.tokens[1] == 0 and all(map(math.isfinite, curve.losses + curve.norms))
    assert all(weight.isfinite().all() for weight in curve.weights.values())


@pytest.mark.slow
def test_an_overfitted_model_stops_at_the_end_of_turn_that_it_was_given(tmp_path):
    replies = {"one": "the first", "two": "a <mood> value", "three": "no", "four": "it is 4"}
    records = [{"messages": chat(*exchange)} for exchange in replies.items()]
    run = train(
        tmp_path / "run",
        f"model.name={save_model(tmp_path / 'model', 'llama', 'gpt')}",
        f"data.train={save_records(tmp_path / 'a.jsonl', records)}",
        "model.chat_template=chatml",
        f"model.add_tokens={json.dumps(['<|im_start|>', '<|im_end|>', '<mood>'])}",
        "train.steps=80",
        "train.micro_batch=4",
        "optimizer.lr=1e-2",
    )
    model, tokenizer = load_model(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    for question, reply in replies.items():
        prompt = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
        assert answer.tolist() == tokenizer.encode(reply + "<|im_end|>")
