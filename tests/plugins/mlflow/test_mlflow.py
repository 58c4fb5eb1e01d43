"""MLflow logs to a local store here, which its own client reads back."""

import importlib.util
import json
import sys
import types

import pytest

from isotrain import PluginError, RunStopped, UserError
from isotrain.testing import tiny_run
from support.faults import local_plugin, stop_after
from support.reference import read_metrics

ON = "plugins.mlflow.enabled=true"
installed = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("mlflow", "sqlalchemy", "alembic"))),
    reason="needs the mlflow extra",
)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)


def only_run(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (record,) = client.search_runs([client.get_experiment_by_name("isotrain").experiment_id])
    return client, record


@installed
def test_a_resumed_run_is_one_mlflow_run(tmp_path):
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"  # where the default leads
    odd = """
        @hookimpl
        def after_step(metrics, run):
            if run.step == 3:
                run.request_stop()  # so its evaluation comes after this hook
            metrics["top-1 (%)/../x"] = torch.tensor(0.5)
            metrics["rows"] = [{"text": "<b>"}]
    """
    words = [
        ON,
        "plugins.mlflow.tags.team=nlp",
        "cluster.devices=2",
        "run.dir=mine",
        "train.steps=9",
    ]
    words += local_plugin(tmp_path, "odd", odd)
    with pytest.raises(RunStopped):
        tiny_run(*words, "parallel.tensor=2", *stop_after(tmp_path, 1))
    assert only_run(uri)[1].info.status == "KILLED"
    run = tiny_run(*words, "parallel.zero=3")

    client, record = only_run(uri)
    assert (record.info.status, record.info.run_name) == ("FINISHED", "mine")
    assert record.info.run_id == run.summary["plugins"]["mlflow"]["id"]
    assert (record.data.params["parallel.zero"], record.data.tags["parallel.zero"]) == ("0", "3")
    assert record.data.tags["team"] == "nlp"
    assert record.data.metrics["top-1 ___/_/x"] == 0.5
    for key in ("loss", "eval_loss"):
        history = sorted(
            (m.step, m.value) for m in client.get_metric_history(record.info.run_id, key)
        )
        assert history == [
            (line["step"], line[key]) for line in read_metrics(run.dir) if key in line
        ]
    (table,) = tmp_path.glob("mlruns/**/rows/step-00000003.json")
    assert json.loads(table.read_text()) == {"rows": [{"text": "<b>"}]}


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    """It starts sooner than a database."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return (tmp_path / "store").as_uri()


@installed
def test_a_failed_run_is_marked_so(tmp_path, file_store):
    crash = """
        @hookimpl
        def after_step(run):
            assert run.step < 2
    """
    with pytest.raises(PluginError):
        tiny_run(ON, *local_plugin(tmp_path, "crash", crash))
    _, record = only_run(file_store)
    assert record.info.status == "FAILED" and "loss" in record.data.metrics


@installed
def test_an_outage_loses_nothing_and_an_unknown_run_starts_anew(tmp_path, file_store, monkeypatch):
    import threading

    from isotrain_plugins.mlflow import Options, tracker

    (tmp_path / "config.yaml").write_text("train: {steps: 2}")
    notes, warned = [], threading.Event()
    config = types.SimpleNamespace(plugins=types.SimpleNamespace(mlflow=Options()))

    def note(text):
        notes.append(text)
        if "keeps trying" in text:
            warned.set()

    monkeypatch.setattr(tracker, "_SEND_SECONDS", 0.01)
    run = types.SimpleNamespace(config=config, dir=tmp_path, note=note)
    logger = tracker.Tracker(run, file_store, earlier="0" * 32)
    with monkeypatch.context() as outage:
        outage.setattr(tracker.MlflowClient, "log_batch", lambda *_, **__: 1 / 0)
        logger.log(1, {"loss": 2.0})
        assert warned.wait(120)
    logger.log(2, {"loss": 1.0})
    logger.end("FINISHED")
    client, record = only_run(file_store)
    assert [m.value for m in client.get_metric_history(record.info.run_id, "loss")] == [2.0, 1.0]
    assert len(notes) == 2 and "a new one starts" in notes[0]


def test_without_the_package_it_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="pip install mlflow-skinny"):
        tiny_run(ON)


def test_a_password_is_kept_out_of_the_config():
    with pytest.raises(UserError, match="holds a password") as refusal:
        tiny_run(ON, "plugins.mlflow.uri=https://me:hunter2@mlflow.invalid")
    assert "hunter2" not in str(refusal.value)


@installed
@pytest.mark.slow
def test_an_exact_runs_digest_is_one_tag(tmp_path):
    run = tiny_run(ON, "train.exact=true")
    client, record = only_run(f"sqlite:///{tmp_path / 'mlflow.db'}")
    assert record.data.tags["digest"] == run.summary["exact"]["digest"]
    assert client.list_artifacts(record.info.run_id, "digest") == []
