import importlib
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from isotrain import RunFailed, UserError
from isotrain.launch import workers

MODULE = """
import multiprocessing, os, subprocess, time
from isotrain import UserError

def surroundings():
    print("to stdout")
    return os.getcwd(), os.environ.get("ISOTRAIN_TEST_VALUE")

def tunables_at_start():
    entries = open("/proc/self/environ").read().split(chr(0))
    return [entry for entry in entries if entry.startswith("GLIBC_TUNABLES=")]

def refuse():
    raise UserError("first", "second")

def exhaust():
    raise MemoryError

def leave_a_process():
    return subprocess.Popen(["sleep", "600"]).pid

def end_a_forked_process():
    started = multiprocessing.Event()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: (started.set(), time.sleep(100))
    )
    process.start()
    started.wait()
    process.terminate()
    process.join()
    return process.exitcode
"""


@pytest.fixture
def chores(tmp_path, monkeypatch):
    (tmp_path / "chores.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("chores")
    del sys.modules["chores"]


def test_a_worker_has_the_callers_current_surroundings(chores, tmp_path, monkeypatch, capfd):
    server = workers.call(os.getppid)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ISOTRAIN_TEST_VALUE", "new")
    assert workers.call(chores.surroundings) == (str(tmp_path), "new")
    assert capfd.readouterr().out == "to stdout\n"
    assert workers.call(os.getppid) == server


def test_a_variable_that_imports_read_gets_its_own_server(monkeypatch):
    server = workers.call(os.getppid)
    with monkeypatch.context() as patch:
        patch.setattr(workers, "PRELOAD", "a_module_that_is_missing")
        patch.setenv("HF_ISOTRAIN_TEST", "1")
        other = workers.call(os.getppid)
        assert other != server
        os.kill(other, signal.SIGKILL)
        psutil.Process(other).wait(120)
        assert workers.call(os.getppid) not in (server, other)
    assert workers.call(os.getppid) == server


def test_the_allocator_is_tuned_unless_the_user_has_tuned_it(chores, monkeypatch):
    assert "tcache_count=0" in workers.call(chores.tunables_at_start)[0]
    monkeypatch.setattr(workers, "PRELOAD", "os")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "2")
    assert workers.call(chores.tunables_at_start) == []


def test_errors_cross_back(chores):
    with pytest.raises(UserError) as refused:
        workers.call(chores.refuse)
    assert refused.value.messages == ("first", "second")
    with pytest.raises(RunFailed, match=r"(?s)Traceback.*ValueError"):
        workers.call(math.sqrt, -1)
    with pytest.raises(RunFailed, match="killed by SIGKILL"):
        workers.call(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(RunFailed, match=r"train\.micro_batch"):
        workers.call(chores.exhaust)


def test_what_a_worker_started_ends_with_it(chores):
    pid = workers.call(chores.leave_a_process)
    try:
        process = psutil.Process(pid)
        psutil.wait_procs([process], timeout=5)
        assert process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_a_worker_can_end_its_own_pool(chores):
    assert workers.call(chores.end_a_forked_process) == -signal.SIGTERM


def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing(tmp_path):
    script = """
import os, psutil
from isotrain.launch import workers

workers.PRELOAD = "json"
print("top level")
server = psutil.Process(workers.call(os.getppid))
print(server.pid, server.cmdline()[-2])
"""
    (tmp_path / "script.py").write_text(script)
    deep = tmp_path / ("long" * 30)  # No socket's path could be as long.
    deep.mkdir()
    options = {"text": True, "env": os.environ | {"TMPDIR": str(deep)}, "stderr": subprocess.STDOUT}
    first, second = subprocess.check_output(
        [sys.executable, tmp_path / "script.py"], **options
    ).splitlines()
    server, folder = second.split()
    assert first == "top level" and "isotrain-server-" in folder
    assert not psutil.pid_exists(int(server)) and not Path(folder).exists()


def test_the_launcher_imports_no_torch():
    modules = "isotrain.flow, isotrain.launch.clusters.slurm_job, isotrain.cli.ssh_host"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks from a loaded server")
def test_a_worker_starts_with_what_a_run_imports():
    loaded = workers.call(eval, "list(__import__('sys').modules)")
    steps = {"isotrain.preflight.prepare", "isotrain.rank", "isotrain.training.export.finish"}
    assert steps | {"deepspeed", "transformers"} <= set(loaded)
