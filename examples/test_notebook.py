"""Runs the notebook in a real Jupyter kernel."""

import threading
import time
from pathlib import Path

import pytest

import isotrain

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
KernelManager = pytest.importorskip("jupyter_client").KernelManager


def test_it_is_interrupted_resumes_and_generates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(Path(__file__).with_name("notebook.ipynb"), 4)
    *setup, training, generating = [
        (cell, number) for number, cell in enumerate(notebook.cells) if cell.cell_type == "code"
    ]
    client = nbclient.NotebookClient(notebook, timeout=300, kernel_manager_class=KernelManager)

    def interrupt_once_it_trains():
        while not any(log.stat().st_size for log in tmp_path.glob("runs/*/metrics.jsonl")):
            time.sleep(0.01)
        client.km.interrupt_kernel()

    with client.setup_kernel():
        for cell in setup:
            client.execute_cell(*cell)
        threading.Thread(target=interrupt_once_it_trains, daemon=True).start()
        with pytest.raises(nbclient.exceptions.CellExecutionError, match="RunStopped"):
            client.execute_cell(*training)
        (stopped,) = isotrain.read_runs(["runs"])
        assert stopped.status == "stopped" and 0 < len(stopped.metrics) < 150
        # Running the cells again makes new objects, with the same content.
        for cell in (*setup, training, generating):
            client.execute_cell(*cell)

    printed = "".join(output.get("text", "") for output in training[0].outputs)
    assert f"Resuming after step {len(stopped.metrics)}." in printed and "150/150" in printed
    (finished,) = isotrain.read_runs(["runs"])
    assert finished.summary["layout"]["data"] == 2
    assert generating[0].outputs[-1]["data"]["text/plain"] == "[' three', ' seven']"
