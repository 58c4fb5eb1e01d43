"""Each way of writing a pair or a labelled reply gives the right rows."""

import csv
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import IGNORE, UserError
from isotrain.compose.compose import compose
from isotrain.data.prepare import prepare_data
from support.corpus import all_rows, chat, save_records, tokenizer_of, trained_spans
from support.plugin_packages import refusal

GOOD = {"prompt": "Sky:", "chosen": " blue", "rejected": " black"}
ASKED, (YES, NO) = chat("2 + 2?"), ({"role": "assistant", "content": t} for t in ("4", "five"))


def read(folder, records, *overrides, task="dpo", kind="bytes"):
    path = save_records(folder / "records.jsonl", records) if isinstance(records, list) else records
    config, tokenizer = (
        compose([f"task={task}", f"data.train={path}", "data.eval=null", *overrides]),
        tokenizer_of(kind),
    )
    return prepare_data(config, tokenizer, SimpleNamespace(vocab_size=len(tokenizer)))


def trained(data, kind="bytes"):
    """The trained text of the first row's examples, without the ends of turns."""
    tokenizer = tokenizer_of(kind)
    return [
        [re.sub(r"<\|.*?\|>", "", span) for span in trained_spans(example, tokenizer)]
        for example in data.train.row(0).examples()
    ]


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[turn["role"]], "value": turn["content"]} for turn in messages]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": "4", "rejected": "five"},
        {"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": "2 + 2?", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": ASKED, "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": "2 + 2?", "chosen": [YES], "rejected": [NO]},
        {
            "conversations": sharegpt(ASKED),
            "chosen": sharegpt([YES])[0],
            "rejected": sharegpt([NO])[0],
        },
    ],
)
def test_a_chat_gives_the_same_pair_in_each_form(tmp_path, record):
    usual = read(tmp_path, [{"prompt": ASKED, "chosen": [YES], "rejected": [NO]}], kind="chatml")
    assert trained(usual, "chatml") == [["4"], ["five"]]
    assert read(tmp_path, [record], kind="chatml").fingerprint == usual.fingerprint


def test_earlier_replies_belong_to_the_prompt(tmp_path):
    start = chat("Hi", "Hello", "2 + 2?")
    data = read(tmp_path, [{"chosen": [*start, YES], "rejected": [*start, NO]}], kind="chatml")
    assert trained(data, "chatml") == [["4"], ["five"]]


def test_a_chat_that_goes_on_from_the_other_leaves_both_a_reply(tmp_path):
    record = {"chosen": chat("Q", "A"), "rejected": chat("Q", "A", "Sure?", "No")}
    assert trained(read(tmp_path, [record], kind="chatml"), "chatml") == [["A"], ["A", "No"]]


@settings(max_examples=25)
@given(*[st.text("ab ", min_size=1, max_size=5).filter(str.strip)] * 2)
def test_the_shared_prompt_and_a_side_rebuild_that_side(tmp_path_factory, chosen, rejected):
    records = [{"chosen": chosen, "rejected": rejected}, {"chosen": "Red ", "rejected": "Blue"}]
    data, tokenizer = read(tmp_path_factory.mktemp("pairs"), records), tokenizer_of("bytes")
    assert data.counts["train"]["left_out"] == (chosen == rejected)
    kept = records[1:] if chosen == rejected else records
    for record, row in zip(kept, all_rows(data.train), strict=True):
        sides = row.examples()
        prompts = [side.input_ids[side.labels == IGNORE].tolist() for side in sides]
        if record["chosen"][0] != record["rejected"][0]:  # No first token is ever predicted.
            prompts = [prompt[1:] for prompt in prompts]
        whole = [tokenizer.decode(side.input_ids, skip_special_tokens=True) for side in sides]
        assert whole == list(record.values()) and prompts[0] == prompts[1]
        assert len(prompts[0]) <= 1 or len({s.input_ids[len(prompts[0])] for s in sides}) == 2
    assert any("some pairs have no prompt" in note for note in data.notes)


@pytest.mark.parametrize(
    "record",
    [
        {**GOOD, "rejected": GOOD["chosen"]},
        {**GOOD, "chosen": ""},
        {**GOOD, "prompt": "x" * 20},
        {**GOOD, "chosen": " blue" * 9 + "!", "rejected": " blue" * 9 + "?"},
    ],
)
def test_a_pair_that_teaches_nothing_is_left_out_and_counted(tmp_path, record):
    data = read(tmp_path, [GOOD, record], "data.seq_len=16")
    assert len(data.train) == data.counts["train"]["left_out"] == 1
    assert any("left out" in note and "line 2" in note for note in data.notes)
    with pytest.raises(UserError, match=r"Every record .* is left out"):
        read(tmp_path, [record], "data.seq_len=16")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*chat("Hi", "Hello"), *ASKED, YES], "label": False},
        {"conversations": sharegpt([*chat("Hi", "Hello"), *ASKED, YES]), "kto_tag": "False"},
        {"prompt": [*chat("Hi", "Hello"), *ASKED], "completion": [YES], "label": 0},
    ],
)
def test_a_kto_label_is_on_the_last_reply(tmp_path, record):
    data = read(tmp_path, [record], task="kto", kind="chatml")
    assert trained(data, "chatml") == [["4"]] and data.train.row(0).values == (0,)


def test_a_reward_model_gets_only_whole_replies(tmp_path):
    data = read(tmp_path, [GOOD, {**GOOD, "chosen": " blue" * 9}], "data.seq_len=16", task="reward")
    assert data.counts["train"]["left_out"] == 1 and data.train.row(0).labels.tolist() == [1, 0]


def test_a_changed_kto_label_is_changed_data(tmp_path):
    records = [{"prompt": "Sky:", "completion": " blue", "label": label} for label in (True, False)]
    good, bad = (read(tmp_path, [record], task="kto") for record in records)
    assert good.fingerprint != bad.fingerprint and good.train.row(0).values == (1,)


@pytest.mark.parametrize(
    ("task", "record", "message"),
    [
        ("auto", GOOD, "fit no known shape.* fit task=dpo, orpo, reward or simpo"),
        ("auto", {"prompt": "a", "completion": "b", "label": False}, "to avoid.* fit task=kto"),
        ("kto", GOOD, "fit task=dpo, orpo, reward or simpo"),
        (
            "kto",
            {"prompt": "a", "completion": "b", "label": "fine"},
            "true or false, and is 'fine'",
        ),
        ("dpo", {**GOOD, "rejected": None}, 'line 1: "rejected" has no value'),
        ("dpo", {**GOOD, "images": ["a.png"]}, "text alone"),
        ("dpo", {"chosen": [YES], "rejected": [NO]}, "these replies have no prompt"),
    ],
)
def test_a_file_that_the_task_cannot_use_is_refused(tmp_path, task, record, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, [record], task=task)


def test_options_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"Use data\.pack=false"):
        read(tmp_path, [GOOD], "data.pack=true")
    assert "not ipo" in refusal("task=dpo", "task.loss_type=ipo", "task.label_smoothing=0.1")
    assert "2 or more" in refusal("task=kto", "train.global_batch=1")


SIDES = {"chosen": "4", "rejected": "five"}
EARLIER = chat("Hello", "Hi", "2 + 2?")


def tokens(data):
    return [(row.input_ids.tolist(), row.labels.tolist()) for row in all_rows(data.train)]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "2 + 2?", **SIDES}, ASKED),
        ({"instruction": "2 + 2?", "input": "", **SIDES}, ASKED),
        ({"instruction": "2 + 2?", "chosen": YES, "rejected": NO}, ASKED),
        ({"messages": ASKED, "chosen": YES, "rejected": NO}, ASKED),
        ({"system": "", "prompt": "2 + 2?", **SIDES}, "2 + 2?"),
        ({"messages": [*ASKED, YES], "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]}, ASKED),
        ({"instruction": "2 + 2?", "history": [["Hello", "Hi"]], **SIDES}, EARLIER),
        ({"prompt": "2 + 2?", "history": [["Hello", "Hi"]], **SIDES}, EARLIER),
        (
            {"system": "Be brief.", "question": "2 + 2?", **SIDES},
            [{"role": "system", "content": "Be brief."}, *ASKED],
        ),
    ],
)
def test_a_pair_never_loses_its_prompt(record, prompt, tmp_path):
    found = tokens(read(tmp_path, [record], kind="chatml"))
    assert found == tokens(read(tmp_path, [{"prompt": prompt, **SIDES}], kind="chatml"))


@pytest.mark.parametrize("write", [json.dumps, repr, lambda cell: str(np.array(cell))])
def test_a_tables_cells_may_hold_the_messages(write, tmp_path):
    record = {"prompt": EARLIER, "chosen": [YES], "rejected": [NO]}
    with (table := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, map(write, record.values())])
    found, expected = (read(tmp_path, source, kind="chatml") for source in (table, [record]))
    assert tokens(found) == tokens(expected)


def test_an_empty_prompt_is_refused(tmp_path):
    with pytest.raises(UserError, match='line 2: "prompt" has no value'):
        read(tmp_path, [GOOD, GOOD | {"prompt": ""}])


def test_a_kto_label_may_be_yes_or_no(tmp_path):
    records = [{"prompt": "q", "completion": "a", "label": word} for word in ("Yes", "no")]
    assert [row.values for row in all_rows(read(tmp_path, records, task="kto").train)] == [
        (1,),
        (0,),
    ]
