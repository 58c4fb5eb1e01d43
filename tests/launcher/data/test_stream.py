"""`data.stream`: the order of its rows, without a run."""

import bz2
import gzip
import json
import re
import time
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.training import TrainConfig
from isotrain.data import stream, tokenizing
from isotrain.data.files import pieces
from isotrain.data.prepare import open_stream, prepare_data
from isotrain.data.shard_log import ShardLog, changed_shards
from support.corpus import replace_keeping_size_and_time, save_megatron, save_shards, tokenizer_of

BYTES = tokenizer_of("bytes")
MODEL = SimpleNamespace(tokenizer=BYTES, config=SimpleNamespace(vocab_size=len(BYTES)))


@pytest.fixture(autouse=True)
def small_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200)
    monkeypatch.setattr(pieces, "_PAUSES", (0, 0))


def streamed(train, seed=0, stored=None, helped=False, **options):
    data = DataConfig(train if isinstance(train, list) else str(train), stream=True, **options)
    config = Config(data=data, train=TrainConfig(seed=seed))
    prepared = prepare_data(config, BYTES, MODEL.config)
    return open_stream(config, prepared, MODEL, (), stored=stored, helped=helped)


def texts(rows, start, stop):
    return [
        BYTES.decode(rows.row(n).input_ids, skip_special_tokens=True) for n in range(start, stop)
    ]


def numbers(rows, start, stop):
    return [int(n) for text in texts(rows, start, stop) for n in re.findall(r"\d+", text)]


def test_each_epoch_has_each_row_once_in_an_order_of_its_own(tmp_path):
    corpus = save_shards(tmp_path / "corpus", 10, 20)
    rows = streamed(corpus)
    first, second = numbers(rows, 0, 200), numbers(rows, 200, 400)
    assert sorted(first) == sorted(second) == list(range(200)) != first != second
    assert len({number // 20 for number in first[:16]}) >= 5
    assert numbers(streamed(corpus, seed=1), 0, 200) != first
    assert numbers(streamed(corpus), 150, 151) == first[150:151]
    assert rows.origin(77) == f"{corpus}/{first[77] // 20}.jsonl, line {first[77] % 20 + 1}"
    assert first[:8] == [146, 123, 141, 66, 142, 180, 185, 46]  # Stored runs depend on this order.


def test_helpers_change_no_row(tmp_path, monkeypatch):
    corpus = save_shards(tmp_path / "corpus", 10, 20)
    rows = streamed(corpus, helped=True, workers=3)
    with rows.helpers:
        found = numbers(rows, 0, 200)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another"))
    assert found == numbers(streamed(corpus, workers=1), 0, 200)


@pytest.mark.parametrize("stop", [20, 90, 170])
def test_a_resume_reads_none_of_the_windows_behind_it(tmp_path, monkeypatch, stop):
    corpus = save_shards(tmp_path / "corpus", 10, 20)
    rows = streamed(corpus)
    expected = numbers(rows, 0, 220)
    state = json.loads(json.dumps(rows.state(stop)))
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another"))
    resumed, read, run = streamed(corpus, stored=state), [], tokenizing.SourceTokenizer.run
    monkeypatch.setattr(tokenizing.SourceTokenizer, "run", lambda s, n: read.append(s) or run(s, n))
    assert numbers(resumed, stop, stop + 1) == expected[stop : stop + 1] and len(read) <= 8
    assert numbers(resumed, stop, 220) == expected[stop:]


def as_parquet(data):
    table = pyarrow.Table.from_pylist(list(map(json.loads, data.splitlines())))
    pyarrow.parquet.write_table(table, sink := pyarrow.BufferOutputStream(), row_group_size=3)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        (".json.gz", gzip.compress),
        (".jsonl.bz2", bz2.compress),
        (".jsonl.zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
        (".jsonl", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n").rstrip()),
        (".parquet", as_parquet),
    ],
)
def test_each_format_is_read_in_pieces_from_any_place(tmp_path, monkeypatch, suffix, convert):
    (folder := tmp_path / "converted").mkdir()
    for shard in save_shards(tmp_path / "corpus", 2, 40).iterdir():
        (folder / f"{shard.stem}{suffix}").write_bytes(convert(shard.read_bytes()))
    rows = streamed(folder)
    found = numbers(rows, 0, 80)
    assert sorted(found) == list(range(80)) and rows.state(70)[0][0] > 0
    assert rows.origin(70).endswith(f" {found[70] % 40 + 1}")
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another"))
    assert numbers(streamed(folder, stored=rows.state(70)), 70, 80) == found[70:]


def test_a_text_loses_no_line(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {n}\n" for n in range(200)))
    rows = streamed(tmp_path / "a.txt", seq_len=300, shuffle=False)
    assert numbers(rows, 0, 9)[:200] == list(range(200))


def test_megatrons_files_stream_and_pack(tmp_path):
    for shard in range(2):
        save_megatron(tmp_path / f"{shard}", [[[100 * shard + n] * 8] for n in range(50)])
    rows = streamed(tmp_path / "*.bin", seq_len=16, pack=True)
    assert rows.lengths(np.arange(50)).tolist() == [16] * 50
    found = Counter(np.concatenate([rows.row(n).input_ids for n in range(50)]).tolist())
    assert found == dict.fromkeys([*range(50), *range(100, 150)], 8)


def test_weights_are_shares_of_the_rows_at_every_position(tmp_path):
    weights = {"a": 0.6, "b": 0.3, "c": 0.1}
    items = [
        {"path": str(save_shards(tmp_path / word, 2, 10, word)), "weight": weight}
        for word, weight in weights.items()
    ]
    rows = streamed(items)
    words = [text[0] for text in texts(rows, 0, 100)]
    for stop in range(1, 101):
        assert all(abs(words[:stop].count(w) - share * stop) < 2 for w, share in weights.items())
    progress = [(source["rows"], source["epoch"]) for source in rows.progress(100)]
    assert progress == [(60, 2), (30, 1), (10, 0)]


def test_a_failed_read_is_tried_again_and_then_named(tmp_path, monkeypatch):
    corpus, faults, read = save_shards(tmp_path / "corpus", 1, 40), [], pieces._Reader.read

    def flaky(self, offset):
        if faults:
            raise faults.pop()
        return read(self, offset)

    monkeypatch.setattr(pieces._Reader, "read", flaky)
    rows = streamed(corpus, shuffle=False)
    faults += [ConnectionError("reset")] * 2
    assert numbers(rows, 0, 10) == list(range(10)) and not faults
    faults += [ConnectionError("reset")] * 3
    with pytest.raises(UserError, match=r"0\.jsonl, from line \d+: 3 tries .* reset"):
        rows.row(39)
    assert numbers(rows, 0, 40) == list(range(40))


def test_a_late_bad_record_is_named_or_skipped_and_counted(tmp_path):
    shard = save_shards(tmp_path / "corpus", 1, 40) / "0.jsonl"
    shard.write_text(shard.read_text().replace('"row 30', "row 30"))
    with pytest.raises(UserError, match=r"0\.jsonl, line 31: this record is not valid JSON"):
        numbers(streamed(shard), 0, 39)
    rows = streamed(shard, on_error="skip")
    assert sorted(numbers(rows, 0, 39)) == [n for n in range(40) if n != 30]
    assert rows.progress(39)[0]["bad_records"] == 1


def test_a_hub_dataset_streams_from_its_files(tmp_path, monkeypatch):
    """The library takes a folder for a data set's name, so no Hub is needed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    save_shards(tmp_path / "corpus/train", 3, 10)
    save_shards(tmp_path / "corpus/test", 9, 10)
    assert sorted(numbers(streamed("hf:corpus"), 0, 30)) == list(range(30))
    with pytest.raises(UserError, match="streams whole splits, and has train, test"):
        streamed([{"path": "hf:corpus", "split": "train[:5]"}])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data.eval=null train.epochs=2", "Set train.tokens or train.steps"),
        ("data.eval=null checkpoint.per_epoch=2", "Use checkpoint.every"),
        ("data.eval=null data.limit=5", "does not take data.limit"),
    ],
)
def test_what_needs_the_whole_corpus_is_refused(words, cause):
    with pytest.raises(UserError, match=cause):
        compose(["data.stream=true", *words.split()])


@pytest.mark.parametrize("fraction", [0.1, "0.1"])
def test_a_held_out_fraction_is_refused(tmp_path, fraction):
    with pytest.raises(UserError, match="holds no fraction out"):
        streamed(save_shards(tmp_path / "corpus", 1, 5), eval=fraction)


def test_a_table_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text\nhello\n")
    with pytest.raises(UserError, match=r"data\.stream reads Parquet"):
        streamed(tmp_path / "a.csv")


@pytest.mark.parametrize("small_corpus", [0, 1 << 27])
def test_a_replaced_shard_is_tokenized_again(tmp_path, monkeypatch, small_corpus):
    monkeypatch.setattr(stream, "_SMALL_CORPUS", small_corpus)
    corpus = save_shards(tmp_path / "corpus", 1, 5)
    assert texts(streamed(corpus, shuffle=False), 0, 1) == ["row 0 "]
    replace_keeping_size_and_time(corpus / "0.jsonl", b"row", b"cow")
    assert texts(streamed(corpus, shuffle=False), 0, 1) == ["cow 0 "]


def test_a_large_corpus_is_held_to_the_shards_that_were_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_SMALL_CORPUS", 0)
    corpus = save_shards(tmp_path / "corpus", 3, 5)

    def sources():
        return streamed(corpus)._stream.sources

    log = ShardLog(sources(), {})
    log.opened(0, 0)
    log.opened(0, 1)
    while not all(digest for _, digest in log.state().values()):
        time.sleep(0.01)
    for shard, new in enumerate([b"row", b"cow", b"cow"]):
        replace_keeping_size_and_time(corpus / f"{shard}.jsonl", b"row", new)
    assert changed_shards(sources(), log.state()) == [str(corpus / "1.jsonl")]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1251", "shift_jis"])
def test_a_stream_detects_encodings_as_a_whole_file_does(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    japanese = encoding == "shift_jis"
    words = (
        "今日は天気がとても良いので、公園を散歩しました。" if japanese else "Сегодня хорошая погода"
    )
    expected = [f"{words} {n}" for n in range(80)]
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in expected)
    (path := tmp_path / "a.jsonl").write_bytes("".join(lines).encode(encoding))
    assert texts(streamed(path, shuffle=False), 0, 80) == expected


def test_an_overlong_line_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_LONGEST_LINE", 1000)
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"text": "a"}\n{"text": "' + b"a" * (1 << 26) + b'"}\n'))
    tracemalloc.start()
    with pytest.raises(UserError, match=r"a\.jsonl\.gz, line 2: .* characters"):
        streamed(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 25


def test_an_address_lists_the_files_that_a_folder_does(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    names = ["licenses", "readme-tips", "train", "README", "test", ".hidden"]
    for number, name in enumerate(names):
        (corpus / f"{name}.jsonl").write_text(json.dumps({"text": str(number)}))
    for place in (corpus, f"file://{corpus}"):
        assert numbers(streamed(place, shuffle=False), 0, 6) == [0, 1, 2] * 2
