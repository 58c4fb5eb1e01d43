"""The manual's SQLite source, installed as a third party would install it."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from isotrain import PluginError, UserError
from isotrain.cli.main import main
from support.corpus import prepared, save_records, texts
from support.plugin_packages import install

MANUAL = (Path(__file__).parents[3] / "docs/data.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"^# isotrain_sqlite\.py\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)[1]
CHATS = "sqlite://chats.db/chats"


def execute(statement):
    with closing(sqlite3.connect("chats.db")) as database:
        database.executescript(statement)


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    install(monkeypatch, tmp_path, "sqlite", EXAMPLE, member=("source", "tables"))
    execute(
        "CREATE TABLE chats (prompt, completion, score);"
        "INSERT INTO chats VALUES ('a', 'b', 1), ('c', 'd', 5);"
    )


def test_its_rows_are_those_of_a_file_with_the_same_records():
    data = prepared(CHATS)
    assert texts(data.train) == ["ab<|eos|>", "cd<|eos|>"]
    assert data.train.origin(1) == f"{CHATS}, row 2"
    records = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
    assert data.fingerprint == prepared(save_records(Path("a.jsonl"), records)).fingerprint


def test_it_is_cached_until_its_records_change():
    first, again = prepared(CHATS), prepared(CHATS)
    execute("UPDATE chats SET completion = 'e' WHERE score = 5")
    changed = prepared(CHATS)
    assert [data.counts["cached"] for data in (first, again, changed)] == [False, True, False]
    assert first.fingerprint == again.fingerprint != changed.fingerprint


def test_its_parameters_are_the_keys_of_an_item():
    data = prepared([{"path": CHATS, "where": "score > 3", "prefix": "Q: "}])
    assert texts(data.train) == ["Q: cd<|eos|>"]
    with pytest.raises(UserError, match=r"`wher` does not apply.* Did you mean `where`"):
        prepared([{"path": CHATS, "wher": "score > 3"}])
    with pytest.raises(UserError, match="`split` does not apply"):
        prepared([{"path": CHATS, "split": "train"}])


def test_errors_name_the_record():
    execute("UPDATE chats SET completion = NULL WHERE score = 5")
    with pytest.raises(UserError, match=f'{CHATS}, row 2: "completion" has no value'):
        prepared(CHATS)
    with pytest.raises(PluginError, match=r"chats\.db/chat, row 1: .*no such table"):
        prepared("sqlite://chats.db/chat")
    with pytest.raises(UserError, match="no such database"):
        prepared("sqlite://other.db/chats")
    with pytest.raises(UserError, match='No installed data source is named "duckdb"'):
        prepared("duckdb://chats.db/chats")


def test_a_file_is_read_even_if_its_name_starts_as_a_source_does():
    Path("sqlite:notes.txt").write_text("a")
    assert texts(prepared("sqlite:notes.txt").train) == ["a<|eos|>"]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("import not_installed", UserError, "Repair or uninstall isotrain_odd"),
        ("def find(item): return 1 / 0", PluginError, "source odd failed on data.train=odd:x"),
        ("def find(item): return [{'text': 'a'}]", PluginError, "list of RecordStreams"),
        ("def find(item): return []", UserError, "found nothing"),
        ("def find(item, table): return []", UserError, "odd:x needs `table`"),
        ("def find(item): return [RecordStream('x', lambda: 'a')]", PluginError, "row 1: .*dict"),
    ],
)
def test_a_faulty_source_is_named_and_breaks_no_other(monkeypatch, tmp_path, code, error, message):
    code = f"from isotrain import RecordStream\n{code}"
    install(monkeypatch, tmp_path, "odd", code, member=("source", "find"))
    with pytest.raises(error, match=message):
        prepared("odd:x")
    assert len(prepared(CHATS).train) == 2


def test_the_data_command_shows_its_rows(capsys):
    assert main(["data", f"data.train={CHATS}", "data.eval=null", "--json"]) == 0
    assert len([json.loads(line) for line in capsys.readouterr().out.splitlines()]) == 2
