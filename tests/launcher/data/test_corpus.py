"""A corpus of many shards: each is cached alone, and bad records can be skipped."""

import gzip
import json
import os
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.data import cache, shards, store, tokenizing
from isotrain.support import digests
from support.corpus import all_rows, prepared, save_megatron, save_shards, texts
from support.hosts import survivors


@pytest.fixture(autouse=True)
def small_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    for module in (digests, shards):
        monkeypatch.setattr(module, "LARGE_FILE", 100)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Lists the shards that any process has tokenized since the last call, and those pids."""
    log, run = tmp_path / "read.log", tokenizing.SourceTokenizer.run

    def logged(self, processes):
        with log.open("a") as file:
            print(self._source.inputs[0].path.name, os.getpid(), file=file)
        time.sleep(0.02)
        return run(self, processes)

    def taken():
        lines = [line.split() for line in log.read_text().splitlines()]
        log.write_text("")
        return sorted(name for name, _ in lines), {pid for _, pid in lines}

    monkeypatch.setattr(tokenizing.SourceTokenizer, "run", logged)
    return taken


@pytest.mark.parametrize("options", [{}, {"pack": True, "eval": 0.2}])
def test_shards_give_the_rows_and_the_notes_of_one_pass(tmp_path, monkeypatch, options):
    corpus = save_shards(tmp_path / "corpus", 5, 20)
    (corpus / "3.jsonl").write_text((corpus / "3.jsonl").read_text() + '{"text": ""}\n')
    monkeypatch.setattr(store, "_opened", store.lru_cache(2)(store._opened.__wrapped__))
    apart = prepared(corpus, seq_len=40, workers=3, **options)
    monkeypatch.setattr(shards, "LARGE_FILE", 10**9)
    together = prepared(corpus, seq_len=40, **options)
    assert [len(data.train.stores[0].parts) for data in (apart, together)] == [5, 1]
    for key in ("fingerprint", "eval_fingerprint", "notes", "counts"):
        assert getattr(apart, key) == getattr(together, key)
    assert texts(apart.train) == texts(together.train)
    assert apart.train.origin(len(apart.train) - 1) == together.train.origin(len(apart.train) - 1)


def test_workers_share_the_shards_and_an_added_one_costs_only_itself(tmp_path, read):
    corpus = save_shards(tmp_path / "corpus", 12, 10)
    prepared(corpus, workers=3)
    names, processes = read()
    assert names == sorted(f"{n}.jsonl" for n in range(12)) and len(processes) > 1
    save_shards(corpus, 13, 10)
    assert len(prepared(corpus, workers=3).train) == 130
    assert read()[0] == ["12.jsonl"]


def test_a_pass_that_a_bad_record_ends_keeps_its_shards(tmp_path, read):
    corpus = save_shards(tmp_path / "corpus", 4, 10)
    good = (corpus / "2.jsonl").read_text()
    (corpus / "2.jsonl").write_text(good + "{broken\n")
    with pytest.raises(UserError, match=r"2\.jsonl, line 11"):
        prepared(corpus, workers=1)
    read()
    (corpus / "2.jsonl").write_text(good)
    prepared(corpus, workers=1)
    assert read()[0] == ["2.jsonl", "3.jsonl"]


def test_a_start_reads_no_shard_again_unless_it_was_touched(tmp_path, monkeypatch):
    corpus, hashed = save_shards(tmp_path / "corpus", 2, 10), []
    monkeypatch.setattr(digests, "_TICK_SECONDS", -1)
    first, stock = prepared(corpus, workers=1), digests.stream_digest
    monkeypatch.setattr(
        digests, "stream_digest", lambda file: hashed.append(file.name) or stock(file)
    )
    assert prepared(corpus, workers=1).fingerprint == first.fingerprint and not hashed
    before = (shard := corpus / "1.jsonl").stat()
    time.sleep(0.02)
    shard.write_text(shard.read_text().replace("row", "ROW"))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(corpus, workers=1).fingerprint != first.fingerprint and hashed == [str(shard)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_bad_records_are_skipped_counted_and_listed(tmp_path, name):
    good = ['{"prompt": "é", "completion": "%d"}'.encode() % n for n in range(3)]
    bad = [b'{"prompt": "a"}', b'{"prompt": "cut', b"7", b'{"prompt": "\xff", "completion": "b"}']
    data = b"\n".join([bad[0], good[0], *bad[1:3], good[1], b"", bad[3], good[2]])
    (path := tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    with pytest.raises(UserError, match="line"):
        prepared(path)
    found = prepared(path, on_error="skip")
    assert [text[:2] for text in texts(found.train)] == ["é0", "é1", "é2"]
    assert found.counts["train"]["bad_records"] == 4
    places = [fault.partition(": ")[0] for fault in found.counts["bad_records"]]
    assert places == [f"{path}, line {n}" for n in (1, 3, 4, 7)]
    assert f"Skipped {found.counts['bad_records'][1]}" in found.notes


def test_indented_json_is_not_taken_for_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps([{"text": "a", "tags": ["b"]}], indent=1))
    with pytest.raises(UserError, match="Write one record per line"):
        prepared(tmp_path / "a.jsonl", on_error="skip")


@pytest.mark.slow
def test_helpers_end_with_a_parent_that_is_killed(tmp_path):
    script = (
        "import os, time; from isotrain.data.helpers import Helpers; "
        "helpers = Helpers(3, time.sleep); helpers.give([[600]] * 3); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    assert not survivors(tmp_path)


def test_a_file_with_no_good_record_says_why(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"odd": 1}\n')
    with pytest.raises(UserError, match=r"No record of .* is good. The first is .*line 1"):
        prepared(tmp_path / "a.jsonl", on_error="skip")


@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
@pytest.mark.parametrize("kind", ["<u2", "<i4"])
def test_megatrons_files_are_read_in_place(tmp_path, ending, kind):
    documents = [[[1, 2, 3], [4, 5]], [], [list(range(10, 21))]]
    save_megatron(tmp_path / "wiki_text_document", documents, kind)
    rows = prepared(tmp_path / f"wiki_text_document{ending}", seq_len=8).train
    expected = [[1, 2, 3, 4, 5], list(range(10, 18)), [18, 19, 20]]
    assert [row.input_ids.tolist() for row in all_rows(rows)] == expected
    assert rows.origin(2).endswith("wiki_text_document.bin, document 3")
    assert (rows.stores[0].parts[0].folder / "tokens").stat().st_size == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tokens, index: tokens.write_bytes(tokens.read_bytes()[:-2]), "not in the file"),
        (lambda tokens, index: index.write_bytes(index.read_bytes()[:-8] + bytes(8)), "leave out"),
        (lambda tokens, index: tokens.unlink(), "cannot read this pair"),
        (lambda tokens, index: index.write_bytes(index.read_bytes()[:-3]), "cut short"),
        (lambda tokens, index: tokens.write_bytes(struct.pack("<3H", 1, 999, 3)), "token id 999"),
    ],
)
def test_damaged_megatron_files_are_refused(tmp_path, damage, cause):
    save_megatron(tmp_path / "a", [[np.array([1, 2, 3])]])
    damage(tmp_path / "a.bin", tmp_path / "a.idx")
    with pytest.raises(UserError, match=cause):
        prepared(tmp_path / "a")


def test_the_cache_is_listed_and_pruned_by_last_use(tmp_path, capsys):
    old, new = (save_shards(tmp_path / name, count, 10) for name, count in (("old", 3), ("new", 4)))
    for shard in old.iterdir():
        shard.write_text(shard.read_text().upper().replace("TEXT", "text"))
    prepared(old)
    prepared(new)
    for entry in cache.entries():
        os.utime(entry.folder, (0, time.time() - 10 * 86400))
    prepared(new)
    assert main(["cache"]) == 0 and str(old) in capsys.readouterr().out
    assert main(["cache", "--prune", "5"]) == 0
    listed = capsys.readouterr().out
    assert str(new) in listed and str(old) not in listed
    assert prepared(new).counts["cached"] and not prepared(old).counts["cached"]
