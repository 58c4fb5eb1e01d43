"""Processes that divide one file's records give all that one process gives."""

import os
import random

import pytest

from isotrain import Shape, UserError
from isotrain.data import helpers, tokenizing
from isotrain.data.record_encoder import RecordEncoder
from support.corpus import PROSE, all_rows, chat, prepared, save_records


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tokenizing, "LARGE_FILE", 100)
    monkeypatch.setattr(helpers, "_BLOCK", 4)


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    def prepared_anew(file, workers, **options):
        monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / f"cache-{workers}"))
        try:
            data = prepared(file, "llama3", seq_len=64, workers=workers, **options)
        except UserError as error:
            return str(error)
        rows = [(row.input_ids.tolist(), row.labels.tolist()) for row in all_rows(data.train)]
        origins = list(map(data.train.origin, range(len(rows))))
        return rows, origins, data.notes, data.counts, data.stop_ids, data.fingerprint

    return prepared_anew


def pairs(count):
    return [{"prompt": f"Say {number}.", "completion": f" {number}"} for number in range(count)]


def random_record(rng, is_chat):
    """Most are ordinary. Some are long, empty, bad, or change how the whole file is read."""

    def text():
        start, size = rng.randrange(50_000), rng.choice([0, 600, *[30] * 10])
        return PROSE[start : start + size] + ("<|eot_id|>" if rng.random() < 0.05 else "")

    if rng.random() < 0.01:
        return {"neither": 1}
    if is_chat:
        return {"messages": chat(text()) if rng.random() < 0.02 else chat(text(), text())}
    system = {"system": "Be brief."} if rng.random() < 0.01 else {}
    return {"prompt": text(), "completion": {} if rng.random() < 0.01 else text()} | system


@pytest.mark.parametrize("seed", range(24))
def test_rows_notes_and_refusals_are_those_of_one_process(tmp_path, outcome, seed):
    rng = random.Random(seed)
    records = [random_record(rng, seed % 2) for _ in range(rng.randrange(40, 90))]
    file = save_records(tmp_path / "a.jsonl", records)
    options = {"on_error": "skip"} if seed % 3 else {}
    options |= {key: rng.random() < 0.3 for key in ("drop_long", "train_on_prompts")}
    assert outcome(file, rng.choice([2, 3]), **options) == outcome(file, 1, **options)


@pytest.mark.parametrize("place", [0, 5, 9, 38])
def test_one_system_message_puts_every_prompt_into_the_template(tmp_path, outcome, place):
    records = pairs(40)
    records[place]["system"] = "Be brief."
    file = save_records(tmp_path / "a.jsonl", records)
    rows, *_ = divided = outcome(file, 3)
    assert len({tuple(ids[:4]) for ids, _ in rows}) == 1
    assert divided == outcome(file, 1)


@pytest.mark.parametrize(("dies_at", "own"), [(None, 12), ("Say 16.", 28)])
def test_helpers_take_their_share_and_the_parent_does_what_a_dead_one_left(
    tmp_path, monkeypatch, outcome, dies_at, own
):
    file, parent, encoded = save_records(tmp_path / "a.jsonl", pairs(36)), os.getpid(), []
    alone, encode = outcome(file, 1), RecordEncoder._encode

    def counted(self, shape, record):
        if record["prompt"] == dies_at and os.getpid() != parent:
            os._exit(1)
        encoded.append(record)
        return encode(self, shape, record)

    monkeypatch.setattr(RecordEncoder, "_encode", counted)
    assert outcome(file, 3) == alone
    assert len(encoded) == own


def test_a_plugins_shape_sees_every_record_in_one_process(tmp_path, outcome):
    seen = []

    def encode(record, encoder):
        seen.append(record["word"])
        return encoder.text(record["word"])

    words = [f"w{number}" for number in range(40)]
    file = save_records(tmp_path / "a.jsonl", [{"word": word} for word in words])
    outcome(file, 3, shapes=[Shape(name="words", columns=("word",), encode=encode)])
    assert seen == words
