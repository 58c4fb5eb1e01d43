"""No part of a record is lost on the way to the model."""

import json

import pytest

from isotrain import UserError
from support.corpus import (
    all_rows,
    chat,
    prepared,
    save_records,
    texts,
    tokenizer_of,
    trained_spans,
)

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
USING_A_TOOL = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "One."},
]


def test_chatml_writes_tools_and_trains_their_calls(tmp_path):
    path = save_records(tmp_path / "a.jsonl", [{"messages": USING_A_TOOL, "tools": [TOOL]}])
    data = prepared(path, "chatml")
    (text,), (row,) = texts(data.train, "chatml"), all_rows(data.train)
    assert f"<tools>\n{json.dumps(TOOL)}\n</tools>" in text and "tool\n1<|im_end|>" in text
    assert trained_spans(row, tokenizer_of("chatml")) == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>',
        "One.<|im_end|>",
    ]


def test_a_template_that_drops_the_tools_stops_the_run(tmp_path):
    path = save_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b"), "tools": [TOOL]}])
    with pytest.raises(UserError, match=r"line 1: .* drop its tools.*data\.accept_dropped=true"):
        prepared(path, "gemma")
    assert prepared(path, "gemma", accept_dropped=True).counts["train"]["dropped_tool_lists"] == 1


def test_a_late_system_message_puts_all_of_a_files_prompts_in_the_template(tmp_path):
    records = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "c", "completion": "d", "system": "s"},
    ]
    chats = [chat("a", "b"), [{"role": "system", "content": "s"}, *chat("c", "d")]]
    found = texts(prepared(save_records(tmp_path / "a.jsonl", records), "chatml").train, "chatml")
    assert found == tokenizer_of("chatml").apply_chat_template(chats, tokenize=False)


def test_a_history_goes_before_the_prompt_untrained(tmp_path):
    record = {"prompt": "c", "completion": "d", "history": [["a", "b"]]}
    data = prepared(save_records(tmp_path / "a.jsonl", [record]), "chatml")
    tokenizer = tokenizer_of("chatml")
    assert texts(data.train, "chatml") == [
        tokenizer.apply_chat_template(chat(*"abcd"), tokenize=False)
    ]
    assert trained_spans(data.train.row(0), tokenizer) == ["d<|im_end|>"]


@pytest.mark.parametrize("task", ["dpo", "kto", "reward"])
def test_held_out_pairs_share_no_prompt_with_the_training_pairs(tmp_path, task):
    records = [
        {"prompt": f"Question {n % 10}:", "chosen": f" yes {n}", "rejected": f" no {n}"}
        for n in range(60)
    ]
    if task == "kto":
        records = [
            {"prompt": r["prompt"], "completion": r["chosen"], "label": True} for r in records
        ]
    data = prepared(save_records(tmp_path / "a.jsonl", records), task=task, eval=0.3)
    trained, held_out = (
        [text.partition(":")[0] for text in texts(rows)] for rows in (data.train, data.eval[""])
    )
    assert len(held_out) == 18 and not set(held_out) & set(trained)


def test_a_pair_does_not_train_without_a_column_that_may_be_its_prompt(tmp_path):
    record = {"problem": "What is two and two?", "chosen": "4", "rejected": "5"}
    path = save_records(tmp_path / "a.jsonl", [record])
    with pytest.raises(UserError, match=r"data\.columns\.prompt=problem"):
        prepared(path, task="dpo")
    (text,) = texts(prepared(path, task="dpo", columns={"prompt": "problem"}).train)
    assert text.count("What is two and two?") == 2


@pytest.mark.parametrize("place", [0, 1])
def test_a_pair_that_lacks_the_prompt_of_its_neighbours_is_refused(tmp_path, place):
    records = [{"prompt": "Two and two?", "chosen": "4", "rejected": "5"}]
    records.insert(place, {"chosen": "6", "rejected": "7"})
    with pytest.raises(UserError, match=f"line {place + 1}: this pair has no prompt, and others"):
        prepared(save_records(tmp_path / "a.jsonl", records), task="dpo")


def test_a_template_without_a_place_for_reasoning_stops_the_run(tmp_path):
    question, reply = chat("a", "b")
    record = {"messages": [question, reply | {"reasoning_content": "hm"}]}
    with pytest.raises(UserError, match="would drop the reasoning of its last reply"):
        prepared(save_records(tmp_path / "a.jsonl", [record]), "chatml")
