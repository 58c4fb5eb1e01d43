"""What each shape of record becomes, and shapes that plugins bring."""

import pytest

from isotrain import PluginError, Row, UserError
from isotrain.data.shapes import Shape
from support.corpus import (
    all_rows,
    chat,
    prepared,
    save_records,
    texts,
    tokenizer_of,
    trained_spans,
)


@pytest.fixture
def prepare(tmp_path):
    def prepare(records, *arguments, **keywords):
        return prepared(save_records(tmp_path / "a.jsonl", records), *arguments, **keywords)

    return prepare


def test_token_ids_are_taken_as_given_with_no_tokenizer(prepare):
    records = [{"input_ids": [5, 6, 7], "labels": [9, -100, 8]}, {"input_ids": [3, 4]}]
    data = prepare(records, None)
    rows = [(row.input_ids.tolist(), row.labels.tolist()) for row in all_rows(data.train)]
    assert rows == [([5, 6, 7], [9, -100, 8]), ([3, 4], [3, 4])]
    assert data.train.targets([0, 1]).tolist() == [1, 1]
    with pytest.raises(UserError, match=r"a\.jsonl: .*model\.tokenizer="):
        prepare([{"text": "a"}], None)


def test_ids_past_16_bits_and_padding(prepare):
    records = [{"input_ids": [0, 70_000, 5, 0], "attention_mask": [0, 1, 1, 0]}]
    row = prepare(records, None, model={"vocab_size": 70_001}).train.row(0)
    assert row.input_ids.tolist() == row.labels.tolist() == [70_000, 5]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 100]}, '"input_ids" holds the token id 100, outside .* of 100'),
        ({"input_ids": [1, -100]}, '"input_ids" holds the token id -100'),
        ({"input_ids": [1, 2], "labels": [1, -1]}, '"labels" holds the token id -1'),
        ({"input_ids": [1, 2], "labels": [2]}, '"labels" has 1 values'),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2**70]}, "too large"),
        ({"input_ids": []}, "no input tokens"),
    ],
)
def test_bad_token_ids_are_refused_with_their_line(prepare, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        prepare([{"input_ids": [1, 2]}, record], None)


def test_text_outside_a_smaller_vocabulary_is_refused(prepare):
    with pytest.raises(UserError, match=r"line 1: .*token id 258, outside"):
        prepare([{"text": "a"}], model={"vocab_size": 200})


@pytest.mark.parametrize("kind", ["gpt", "llama"])
@pytest.mark.parametrize("prompt", ["The value is", "The value is ", "The val", "The value:\n"])
def test_a_prompt_has_the_tokens_that_it_has_in_use(prepare, kind, prompt):
    tokenizer = tokenizer_of(kind)
    row = prepare([{"prompt": prompt, "completion": "ue of it"}], kind).train.row(0)
    assert row.input_ids[row.labels == -100].tolist() == tokenizer(prompt)["input_ids"]
    assert tokenizer.decode(row.input_ids).endswith(f"{prompt}ue of it</s>")


def test_each_row_has_one_eos_target_with_no_pad_token(prepare):
    records = [{"prompt": "Q</s>", "completion": "a </s>" * n} for n in range(1, 5)]
    data = prepare(records, "gpt")
    assert data.pad_id == 2 and data.stop_ids == (2,)
    assert [row.input_ids.tolist().count(2) for row in all_rows(data.train)] == [1] * 4
    assert [row.labels[-1] for row in all_rows(data.train)] == [2] * 4


def test_alpaca_follows_the_template_or_else_a_plain_form(prepare):
    record = {"instruction": "Add", "input": "1 1", "output": 2, "text": "unused"}
    data = prepare([record], "chatml")
    assert (
        data.fingerprint == prepare([{"messages": chat("Add\n\n1 1", "2")}], "chatml").fingerprint
    )
    assert "Alpaca (not read: text)" in data.notes[0]
    plain = prepare([record]).train
    assert texts(plain) == ["### Instruction:\nAdd\n\n### Input:\n1 1\n\n### Response:\n2<|eos|>"]
    assert trained_spans(plain.row(0), tokenizer_of("bytes")) == ["2<|eos|>"]
    longer = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    same = {"messages": chat("a", "b", "c", "d"), "system": "s"}
    assert prepare([longer], "chatml").fingerprint == prepare([same], "chatml").fingerprint


def test_source_and_target_are_what_the_tokenizer_gives(prepare):
    tokenizer = tokenizer_of("t5")
    pairs = [("the cat", "a { dog"), ("the cat is " * 9, "a"), ("a", "the dog is " * 9)]
    records = [{"translation": {"en": source, "de": target}} for source, target in pairs]
    columns = {"source": "translation.en", "target": "translation.de"}
    data = prepare(records, "t5", columns=columns, prefix="say: ", seq_len=16)
    assert data.task == "seq2seq" and data.longest == 16
    for index, (source, target) in enumerate(pairs):
        expected = tokenizer("say: " + source, text_target=target, truncation=True, max_length=16)
        row = data.train.row(index)
        assert row.input_ids.tolist() == expected["input_ids"]
        assert row.labels.tolist() == expected["labels"]
        assert data.train.targets([index]) == len(expected["labels"])
    counts = data.counts["train"]
    assert (counts["truncated"], counts["unknown_tokens"]) == (2, 1)


def test_a_typed_token_stays_text_where_the_vocabulary_spells_it_too(prepare):
    row = prepare([{"source": "a </s> <extra_id_0>", "target": "b"}], "t5").train.row(0)
    assert [id_ for id_ in row.input_ids.tolist() if id_ < 23] == [1]
    assert tokenizer_of("t5").decode(row.input_ids) == "a </s> <extra_id_0></s>"


def test_rows_without_a_label_are_kept_and_counted_unless_all_are(prepare):
    records = [{"prompt": "a" * 20, "completion": "b"}, {"prompt": "a", "completion": ""}]
    with pytest.raises(UserError, match=r"data\.train has no labelled token"):
        prepare(records, seq_len=8)
    data = prepare([*records, {"prompt": "a", "completion": "b"}], seq_len=8)
    assert data.train.targets([0, 1, 2]).tolist() == [0, 0, 2]
    counts = data.counts["train"]
    assert (counts["unlabelled"], counts["truncated"], counts["empty_answers"]) == (2, 1, 1)


def test_a_mapping_chooses_the_shape_and_may_swap_columns(prepare):
    record = {"prompt": "a", "completion": "b", "The Body": "c"}
    assert texts(prepare([record], columns={"text": "the body"}).train) == ["c<|eos|>"]
    swapped = {"prompt": "completion", "completion": "prompt"}
    assert texts(prepare([record], columns=swapped).train) == ["ba<|eos|>"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"columns": {"promt": "q"}}, "Did you mean prompt"),
        ({"columns": {"body": "text"}}, r"data\.columns\.text=body"),
        ({"columns": {"text": "bdy"}}, r"data\.columns\.text=bdy has no effect"),
        ({"prefix": "a"}, r"data\.prefix=a has no effect"),
        ({"noise_span": 5.0}, "is for span corruption"),
        ({"task": "seq2seq"}, "needs an encoder-decoder"),
        ({"tokenizer": "t5", "task": "causal"}, "needs a decoder"),
        ({"tokenizer": "t5", "task": "seq2seq"}, "is plain text"),
        ({"tokenizer": "t5", "pack": True}, r"data\.pack=false"),
        ({"seq_len": 65, "model": {"n_positions": 64}}, "Use data.seq_len=64 or less"),
    ],
)
def test_an_option_that_cannot_work_is_refused(prepare, data, message):
    with pytest.raises(UserError, match=message):
        prepare([{"text": "a"}], **data)


def test_the_row_length_follows_the_model(prepare):
    records = [{"text": "a"}]
    rotary = {"max_position_embeddings": 64, "rope_parameters": {"rope_theta": 1e4}}
    assert prepare(records).seq_len == 1024
    assert prepare(records, model=rotary).seq_len == 64
    longer = prepare(records, model=rotary, seq_len=128)
    assert longer.seq_len == 128 and "more than the 64 positions" in longer.notes[0]


def preference_shape(sides=("chosen", "rejected"), version=""):
    def encode(record, encoder):
        return [encoder.pair(record["prompt"], record[side]) for side in sides]

    return Shape("preference", ("prompt", "chosen", "rejected"), encode, version=version)


PREFERENCES = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "n"} for n in range(4)]


def test_a_plugins_examples_stay_together_as_segments(prepare):
    data = prepare(PREFERENCES, shapes=[preference_shape()], eval=0.25, seq_len=5)
    assert (len(data.train), len(data.eval[""])) == (3, 1)
    assert data.segmented and data.longest == 9
    row = data.eval[""].row(0)
    assert row.segments == (5, 4)
    assert trained_spans(row, tokenizer_of("bytes")) == ["yes", "n<|eos|>"]
    with pytest.raises(UserError, match=r"preference keeps several .*data\.pack=false"):
        prepare(PREFERENCES, shapes=[preference_shape()], seq_len=5, pack=True)


def test_the_cache_covers_a_shapes_closure_and_version(prepare):
    def cached(shape):
        return prepare(PREFERENCES, shapes=[shape], seq_len=33).counts["cached"]

    assert [cached(preference_shape()) for _ in range(2)] == [False, True]
    assert not cached(preference_shape(sides=("rejected", "chosen")))
    assert not cached(preference_shape(version="2"))


@pytest.mark.parametrize(
    "encode", [lambda record, _: record["missing"], lambda *_: None, lambda *_: Row([0.5], [1])]
)
def test_a_faulty_shape_is_named_with_the_record(prepare, encode):
    with pytest.raises(PluginError, match=r"shape mine, .*a\.jsonl, line 1"):
        prepare(PREFERENCES, shapes=[Shape("mine", ["chosen"], encode)])
