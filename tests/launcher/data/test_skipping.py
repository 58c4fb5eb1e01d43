"""`data.skip` takes labels away and moves nothing, and a branch's order misses no row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.data.batches.order import RowOrder
from support.adapting import command, refusal
from support.corpus import save_records

TEXTS = [{"text": letter * 3} for letter in "abcdefgh"]


def test_only_that_example_of_a_packed_row_loses_its_labels(tmp_path, capsys):
    words = [f"data.train={save_records(tmp_path / 'a.jsonl', TEXTS)}", "data.eval=null"]
    words += ["data.pack=true", "data.seq_len=12"]
    whole = command(capsys, "data", *words)
    rows = command(capsys, "data", *words, "data.skip=[a.jsonl:2]")
    assert [row["input_ids"] for row in rows] == [row["input_ids"] for row in whole]
    before, after = (np.concatenate([row["labels"] for row in of]) for of in (whole, rows))
    assert before[before != after].tolist() == [98, 98, 258] and 98 not in after


@pytest.mark.parametrize(
    ("entry", "message"),
    [("a.json", "not FILE:LINE"), ("b.json:1", "not among"), ("a.json:1", "all of")],
)
def test_an_entry_that_names_no_single_record_is_refused(tmp_path, capsys, entry, message):
    (tmp_path / "a.json").write_text(str(TEXTS).replace("'", '"'))
    words = (f"data.train={tmp_path / 'a.json'}", "data.eval=null", "data.pack=false")
    assert message in refusal(capsys, "data", *words, f"data.skip=[{entry}]")


@given(*[st.integers(1, 20)] * 4, st.integers(1, 3))
def test_a_branch_takes_each_row_once_in_each_epoch(rows, first, second, step, repeats):
    before = RowOrder(rows, first, 3, True, repeats)
    after = RowOrder(rows, second, 3, True, repeats, (step, before.position(step)))
    taken = [before.step_rows(n)[1] for n in range(1, step + 1, repeats)]
    taken += [after.step_rows(n)[1] for n in range(step + 1, step + 1 + 25 * repeats, repeats)]
    found = np.concatenate(taken).tolist()
    epochs = [before.epoch_rows(epoch) for epoch in range(len(found) // rows + 1)]
    assert found == np.concatenate(epochs).tolist()[: len(found)]
    assert after.position(step + 25 * repeats) == len(found)
