import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.data.span_corruption import Noise
from support.corpus import PROSE, all_rows, prepared, save_records

EOS = ([], [1])


def noise(density=0.15, span=3.0):
    return Noise(density, span, tuple(range(-2, -302, -1)), EOS, EOS)


@given(st.integers(1, 300), st.floats(0.01, 0.99), st.floats(1, 20), st.integers(0, 5))
def test_input_and_target_rebuild_the_text_at_the_promised_lengths(length, density, span, key):
    text, chosen = np.arange(2, length + 2), noise(density, span)
    row = chosen.corrupt(text, key)
    assert len(row.input_ids) == chosen.input_lengths(length)
    assert len(row.labels) == chosen.target_lengths(length)
    assert row.input_ids[-1] == row.labels[-1] == 1
    parts = np.split(row.labels[:-1], np.flatnonzero(row.labels < 0)[1:])
    spans = {int(part[0]): part[1:].tolist() for part in parts}
    assert list(spans) == list(chosen.sentinels[: len(spans)]) and all(spans.values())
    rebuilt = [id_ for token in row.input_ids[:-1].tolist() for id_ in spans.get(token, [token])]
    assert rebuilt == text.tolist()


@given(st.integers(4, 200), st.floats(0.01, 0.99), st.floats(1, 20))
def test_no_text_up_to_the_chosen_length_overflows_a_row(seq_len, density, span):
    chosen = noise(density, span)
    lengths = np.arange(1, chosen.text_length(seq_len) + 1)
    assert max(chosen.input_lengths(lengths).max(), chosen.target_lengths(lengths).max()) <= seq_len


def test_the_lengths_are_those_of_t5():
    assert noise().text_length(512) == 568 and noise().target_lengths(568) == 114


def test_the_noise_has_golden_values():
    labels = noise().corrupt(np.arange(2, 62), 0, 0, 0).labels
    assert labels.tolist() == [-2, 50, 51, -3, 54, 55, 56, -4, 58, 59, 60, 61, 1]


def test_noise_depends_on_seed_epoch_and_row_and_held_out_noise_on_no_seed(tmp_path):
    path = str(save_records(tmp_path / "a.jsonl", [{"text": PROSE[:150]}] * 2))

    def labels(seed, epoch, held_out=False):
        data = prepared(path, "t5", seq_len=200, seed=seed, eval=path)
        assert data.task == "span_corruption"
        rows = data.eval[""] if held_out else data.train
        found = [row.labels.tolist() for row in all_rows(rows, epoch)]
        assert rows.targets(np.arange(2)).tolist() == [len(row) for row in found]
        return found

    first = labels(0, 0)
    assert first == labels(0, 0) and first[0] != first[1]
    assert first[0] != labels(1, 0)[0] and first[0] != labels(0, 1)[0]
    assert labels(0, 0, held_out=True) == labels(1, 0, held_out=True)


def test_too_few_sentinels_and_pairs_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"needs 28 tokens .* has 20.*<extra_id_\{0\.\.99\}>"):
        prepared("builtin:python-docs", "t5", seq_len=512)
    path = save_records(tmp_path / "a.jsonl", [{"source": "a", "target": "b"}])
    with pytest.raises(UserError, match="span corruption needs plain text"):
        prepared(path, "t5", seq_len=64, task="span_corruption")
