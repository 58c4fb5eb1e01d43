"""wandb runs offline here, and its files are read back."""

import importlib.util
import json
import struct
import sys

import pytest

from isotrain import RunStopped, UserError
from isotrain.testing import tiny_run
from support.faults import stop_after
from support.reference import read_metrics

ON = ("plugins.wandb.enabled=true", "plugins.wandb.mode=offline")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    for kind in ("CONFIG", "CACHE", "DATA", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))


def records(path):
    """wandb's log is LevelDB's: blocks of 32 KiB that hold records, whole or in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")
def test_a_resumed_run_logs_each_step_to_one_wandb_run(tmp_path):
    words = [*ON, "plugins.wandb.tags=[small]", "cluster.devices=2", f"run.dir={tmp_path / 'mine'}"]
    with pytest.raises(RunStopped):
        tiny_run(*words, "parallel.pipeline=2", *stop_after(tmp_path, 1))
    samples = ("enabled=true", "prompts=['3 4']", "max_tokens=2")
    run = tiny_run(*words, "parallel.zero=3", *(f"plugins.samples.{word}" for word in samples))

    files = sorted(run.dir.glob("logs/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2, "rank 0 logs, and no other"
    logged = [record for file in files for record in records(file)]
    starts = [record.run for record in logged if record.HasField("run")]
    assert {start.run_id for start in starts} == {run.summary["plugins"]["wandb"]["id"]}
    assert (starts[0].project, starts[0].display_name) == ("isotrain", "mine")
    assert starts[0].tags == ["small"]
    assert values(starts[-1].config.update)["parallel"]["zero"] == 3
    history = [values(record.history.item) for record in logged if record.HasField("history")]
    for key in ("step", "loss", "grad_norm", "eval_loss"):
        assert [row.get(key) for row in history] == [row.get(key) for row in read_metrics(run.dir)]
    (table,) = run.dir.glob("logs/wandb/*/files/media/table/samples*.json")
    assert json.loads(table.read_text())["data"][0][0] == "3 4"
    assert [record.exit.exit_code for record in logged if record.HasField("exit")] == [0, 0]


def test_without_the_package_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        tiny_run(*ON)
