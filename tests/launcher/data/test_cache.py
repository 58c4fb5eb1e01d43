"""Tokens are cached by content, and no race, kill or damage leaves a wrong entry."""

import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.data import cache, prepare, tokenizing
from support.corpus import PROSE, all_rows, prepared, texts

BUILDER = """
import sys
from isotrain.data.cache import cached

def build(folder):
    (folder / "tokens").write_text("half")
    print("building", flush=True)
    (folder / "tokens").write_text(sys.stdin.readline())
    return {"by": sys.argv[1]}

print("asking", flush=True)
folder, facts, found = cached("key", build)
print(facts["by"], found, (folder / "tokens").read_text().strip())
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text(PROSE[:2000], encoding="utf-8")
    return tmp_path / "notes.txt"


@pytest.fixture
def builder():
    started = []

    def start(name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-c", BUILDER, name], **pipes))
        assert started[-1].stdout.readline() == "asking\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_copy_under_another_name_is_not_tokenized_again(notes, monkeypatch):
    first = prepared(notes, seq_len=64)
    monkeypatch.delattr(tokenizing.SourceTokenizer, "run")
    second = prepared(notes.rename(notes.with_name("moved.txt")), seq_len=64)
    assert (first.counts["cached"], second.counts["cached"]) == (False, True)
    assert second.fingerprint == first.fingerprint
    assert second.train.origin(0).endswith("moved.txt, line 1")


def test_the_fingerprint_is_of_the_rows(notes, tmp_path, monkeypatch):
    first = prepared(notes, seq_len=64).fingerprint
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another host"))
    notes.write_text(PROSE[:2000], encoding="utf-16", newline="\r\n")
    assert prepared(notes, seq_len=64).fingerprint == first
    others = [prepared(notes, seq_len=65), prepared(notes, "gpt", seq_len=64)]
    notes.write_text(PROSE[:1999] + "#", encoding="utf-16", newline="\r\n")
    others.append(prepared(notes, seq_len=64))
    assert len({first, *(data.fingerprint for data in others)}) == 4


def test_of_two_runs_at_once_one_builds(builder):
    first = builder("first")
    assert first.stdout.readline() == "building\n"
    second = builder("second")
    assert first.communicate("whole\n", timeout=120)[0] == "first False whole\n"
    assert second.communicate("other\n", timeout=120)[0] == "first True whole\n"


def test_a_killed_builder_leaves_nothing_that_counts(builder):
    first = builder("first")
    assert first.stdout.readline() == "building\n"
    second = builder("second")
    first.send_signal(signal.SIGKILL)
    assert second.communicate("whole\n", timeout=120)[0] == "building\nsecond False whole\n"
    assert not list(cache.cache_root().glob("*.partial"))


def test_any_build_clears_what_a_killed_one_left_and_spares_a_live_one(builder):
    other = builder("other")
    assert other.stdout.readline() == "building\n"
    cache.cached("while it lives", lambda _: {})
    assert len(list(cache.cache_root().glob("*.partial"))) == 1
    other.kill()
    other.wait()
    cache.cached("afterwards", lambda _: {})
    assert not list(cache.cache_root().glob("*.partial"))


def test_a_damaged_entry_is_built_again(notes):
    expected = texts(prepared(notes).train)
    (tokens,) = cache.cache_root().glob("*/tokens")
    tokens.write_bytes(b"")
    assert texts(prepared(notes).train) == expected


def test_a_file_that_changes_while_it_is_read_is_not_cached(notes, monkeypatch):
    run = tokenizing.SourceTokenizer.run
    monkeypatch.setattr(
        tokenizing.SourceTokenizer, "run", lambda *a: notes.write_text("new") and run(*a)
    )
    with pytest.raises(UserError, match="changed while it was read"):
        prepared(notes)
    assert not list(cache.cache_root().glob("*/tokens"))


def test_a_cache_that_cannot_be_written_names_the_way_out(notes, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(notes))
    with pytest.raises(UserError, match="set ISOTRAIN_CACHE"):
        prepared(notes)


@pytest.mark.parametrize("kind", ["bytes", "t5"])
def test_prepared_data_is_a_small_handle_that_needs_no_heavy_library(notes, kind):
    notes.write_text(PROSE, encoding="utf-8")
    data = prepared(notes, kind, seq_len=16, eval=0.1)
    expected = data.train.row(5).labels.tolist()
    handle = pickle.dumps(data)
    assert len(handle) < 4000
    script = (
        "import pickle, sys; data = pickle.load(sys.stdin.buffer); "
        "print(data.train.row(5).labels.tolist(), "
        "{'torch', 'transformers', 'pyarrow'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=handle, timeout=120)
    assert output.decode() == f"{expected} set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_every_row_leaves_none_of_them_resident(notes):
    notes.write_text(PROSE * 3, encoding="utf-8")
    rows = prepared(notes, seq_len=256).train
    assert len(all_rows(rows)) > 700
    (store,) = rows.stores[0].parts
    tokens = Path("/proc/self/smaps").read_text().split(str(store.folder / "tokens"))[1]
    assert re.search(r"Rss: +(\d+) kB", tokens)[1] == "0"


def test_another_release_leaves_the_cache_whole_and_gets_the_same_rows(notes, monkeypatch):
    """Each release tokenizes anew, and a run begun by the earlier one must still resume."""
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "version", lambda package: "0.0.1")
        before = prepared(notes)
    kept = {path: path.read_bytes() for path in cache.cache_root().glob("*/*")}
    after = prepared(notes)
    assert kept and kept == {path: path.read_bytes() for path in kept}
    assert not after.counts["cached"] and after.fingerprint == before.fingerprint


def test_pruning_spares_what_a_running_job_has_opened(notes, capsys):
    prepared(notes, seq_len=32)
    unused = {entry.folder for entry in cache.entries()}
    for folder in unused:
        os.utime(folder, (0, 0))
    with cache.in_use():
        rows = prepared(notes, seq_len=64).train
        assert main(["cache", "--prune", "0"]) == 0
        assert "a running job may be reading" in capsys.readouterr().out
        assert "".join(texts(rows)).startswith(PROSE[:2000])
        assert not any(folder.exists() for folder in unused)
    assert main(["cache", "--prune", "0"]) == 0 and not list(cache.entries())
