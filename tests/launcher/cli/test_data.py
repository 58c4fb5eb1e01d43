"""`isotrain data`."""

import json

import pytest

from isotrain.cli.main import main
from isotrain.data.batches.order import RowOrder
from support import tiny
from support.corpus import chat, save_records

CHATML = ["model.chat_template=chatml", 'model.add_tokens=["<|im_start|>","<|im_end|>"]']
PLUGIN = """
from isotrain import Shape, hookimpl

@hookimpl
def data_shapes():
    def encode(record, encoder):
        return [encoder.pair("?", record[side]) for side in ("chosen", "rejected")]

    return [Shape("preference", ["chosen", "rejected"], encode)]
"""


@pytest.fixture
def command(capsys, tmp_path):
    model = tiny.save_model(tmp_path / "model")

    def command(records, *arguments, status=0):
        path = save_records(tmp_path / "a.jsonl", records)
        capsys.readouterr()
        assert main(["data", f"model.name={model}", f"data.train={path}", *arguments]) == status
        return capsys.readouterr()

    return command


def test_it_marks_the_trained_tokens_and_gives_the_counts(command):
    records = [{"messages": chat("Hi \x1b[2J", "Né")}]
    shown = command(records, "model.tokenizer=bytes", *CHATML).out
    assert "Hi \\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦Né<|im_end|>⟧\n" in shown
    assert "a.jsonl, line 1" in shown and "a.jsonl: messages, 1 example" in shown
    assert "train: 1 row, 31 tokens, 4 labelled." in shown


def test_json_is_every_row_in_training_order(command):
    rows = tiny.make_rows(9)

    def printed(*arguments):
        return [json.loads(line) for line in command(rows, *arguments).out.splitlines()]

    assert printed("--json", "data.shuffle=false") == rows
    order = RowOrder(9, 8, seed=3, shuffle=True).epoch_rows(0)
    assert printed("train.seed=3", "--json") == [rows[index] for index in order]
    train, held_out = (
        printed("--json", "data.eval=0.2"),
        printed("--json", "--eval", "data.eval=0.2"),
    )
    assert len(held_out) == 2 and sorted(map(str, train + held_out)) == sorted(map(str, rows))


def test_a_plugin_brings_its_shape(command, tmp_path):
    (tmp_path / "pairs.py").write_text(PLUGIN)
    options = ("model.tokenizer=bytes", f"plugins.pairs.file={tmp_path / 'pairs.py'}")
    shown = command([{"chosen": "a", "rejected": "b"}], *options).out
    assert "?⟦a<|eos|>⟧\n--- next example in this row ---\n?⟦b<|eos|>⟧" in shown


def test_a_mistake_is_exit_2_with_nothing_on_stdout(command):
    printed = command([{"input_ids": [1, 2]}, {"input_ids": [1, 500]}], "--json", status=2)
    assert not printed.out and "a.jsonl, line 2" in printed.err
