"""The held-out split, mixtures and packing."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.data.selection import best_fit, held_out, mixture_counts
from support.corpus import all_rows, prepared, save_records, texts


def save_texts(path, *words):
    return str(save_records(path, [{"text": word} for word in words]))


def test_held_out_rows_follow_from_content_alone(tmp_path):
    words = [f"word {n % 40}" for n in range(100)]
    data = prepared(save_texts(tmp_path / "a.jsonl", *words), eval=0.2)
    train, held = texts(data.train), texts(data.eval[""])
    assert not set(train) & set(held)
    assert Counter(train + held) == Counter(word + "<|eos|>" for word in words)
    assert len(held) == pytest.approx(20, abs=1)
    again = prepared(save_texts(tmp_path / "b.jsonl", *words[::-1]), eval="0.2", seed=7)
    assert texts(again.eval[""]) == held[::-1]


def test_the_split_and_the_fingerprint_have_golden_values(tmp_path):
    """Stored runs resume only while these stay as they are."""
    data = prepared(save_texts(tmp_path / "a.jsonl", *"abcdefghij"), eval=0.2)
    assert [text[0] for text in texts(data.eval[""])] == ["c", "f"]
    assert (data.fingerprint, data.eval_fingerprint) == (
        "b12ed591eba67644953c3b65a7df80cc",
        "326778a6ace280757bfb454b750a8ffd",
    )


@given(st.lists(st.integers(0, 9), min_size=2), st.floats(0.001, 0.999))
def test_both_sides_get_rows_and_share_none(values, fraction):
    digests = np.array(values, np.uint64)
    if len(set(values)) == 1:
        with pytest.raises(UserError, match="only one distinct"):
            held_out(digests, fraction)
        return
    held = held_out(digests, fraction)
    assert held.any() and not held.all()
    assert not set(digests[held]) & set(digests[~held])


def test_named_sets_and_their_overlap_with_training(tmp_path):
    first, second = (
        save_texts(tmp_path / "a.jsonl", "a", "b"),
        save_texts(tmp_path / "b.jsonl", "c"),
    )
    data = prepared(first, eval={"new": second, "both": [second, {"path": first}]})
    assert {name: len(rows) for name, rows in data.eval.items()} == {"new": 1, "both": 3}
    assert "also trained on: 2" in data.notes[-1]


def test_weights_are_shares_of_the_epoch_spread_evenly(tmp_path):
    large = save_texts(tmp_path / "a.jsonl", *(f"a{n}" for n in range(30)))
    small = save_texts(tmp_path / "b.jsonl", *(f"b{n}" for n in range(4)))
    off = save_texts(tmp_path / "c.jsonl", "c")
    mixture = [{"path": large, "weight": 3}, small, {"path": off, "weight": 0}]
    rows = texts(prepared(mixture).train)
    assert "".join(row[0] for row in rows) == "aaba" * 10
    assert sorted(Counter(row for row in rows if row[0] == "b").values()) == [2, 2, 3, 3]
    assert len(set(rows)) == 34
    split = prepared(mixture, eval=0.3)
    held = texts(split.eval[""])
    assert len(held) == len(set(held)) == 10 and not set(held) & set(texts(split.train))


def test_weights_that_would_fill_the_disk_are_refused():
    with pytest.raises(UserError, match="would repeat"):
        mixture_counts([1000, 10], [1e-9, 1])


def slow_best_fit(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [load for load in loads if load + length <= capacity]
        if fitting:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return sorted(loads)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_is_best_fit_decreasing(lengths):
    rows = best_fit(np.array(lengths), 20)
    assert sorted(np.bincount(rows, lengths).tolist()) == slow_best_fit(lengths, 20)
    assert list(dict.fromkeys(rows.tolist())) == list(range(rows.max() + 1))


def test_packed_rows_hold_each_example_once_and_predict_across_no_boundary(tmp_path):
    path = save_texts(tmp_path / "a.jsonl", *(chr(65 + n) * (1 + n * 7 % 23) for n in range(40)))
    plain, packed = prepared(path, seq_len=32), prepared(path, seq_len=32, pack=True)
    assert packed.segmented and not plain.segmented and packed.longest == 32
    examples = []
    for index, row in enumerate(all_rows(packed.train)):
        starts = np.cumsum(row.segments[:-1], dtype=int)
        assert (row.labels[starts] == -100).all()
        assert packed.train.targets([index]) == (row.labels[1:] != -100).sum()
        examples += [part.tolist() for part in np.split(row.input_ids, starts)]
    assert sorted(examples) == [row.input_ids.tolist() for row in all_rows(plain.train)]
    assert packed.counts["train"]["labelled_tokens"] == plain.counts["train"]["labelled_tokens"]
    assert packed.fingerprint != plain.fingerprint
