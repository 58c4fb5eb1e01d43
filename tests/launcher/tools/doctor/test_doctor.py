import json
import re
import time

import pytest

from isotrain.cli.main import main
from isotrain.launch import workers
from isotrain.tools.doctor import examine


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the command sets it, and it must not outlast a test


def findings(capsys, status):
    assert main(["doctor", "--json"]) == status
    found = json.loads(capsys.readouterr().out)
    return found["device"], {check["name"]: check for check in found["checks"]}


@pytest.mark.slow
def test_a_sound_machine_passes(capsys):
    device, checks = findings(capsys, 0)
    assert device == "cpu" and "among 2 ranks" in checks["collectives"]["detail"]
    assert checks["attention, varlen"]["skipped"] and checks["liger"]["skipped"]
    for name in ("attention, by_example", "chunked loss", "nf4"):
        assert checks[name]["ok"] and checks[name]["error"] > 0 and checks[name]["speed"] > 0


@pytest.mark.slow
def test_a_plugins_wrong_kernel_fails_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "off_by_one.py").write_text(
        "from isotrain import check_kernel, hookimpl, random_inputs\n"
        "@hookimpl\n"
        "def check_device(device):\n"
        "    import torch\n"
        "    inputs = random_inputs([(9,)], device, torch.float32)\n"
        "    wrong_gradient = lambda x: x.sin() + (x - x.detach())\n"
        "    return [check_kernel('sine', wrong_gradient, torch.sin, inputs)]\n"
    )
    (package := tmp_path / "off_by_one-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: off-by-one\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[isotrain]\noff_by_one = off_by_one\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "FAILED" in line] == ["sine"]
    assert "torch 2." in lines[0] and lines[-1].endswith("failed: 1.")


def test_a_hang_is_a_finding(monkeypatch, capsys):
    call = workers.call
    monkeypatch.setattr(examine, "_KERNEL_SECONDS", 0.1)
    monkeypatch.setattr(workers, "call", lambda target, **options: call(time.sleep, 60, **options))
    assert "no answer in 0.1 seconds" in findings(capsys, 1)[1]["torch"]["detail"]


@pytest.mark.soft_gpu
def test_on_a_small_gpu_without_triton_only_tritons_kernels_fail(monkeypatch, capsys):
    monkeypatch.setenv("SOFT_CUDA_BYTES", str(2**31))
    device, checks = findings(capsys, 1)
    assert device == "cuda" and "nccl among 8 ranks" in checks["collectives"]["detail"]
    for name in ("attention, by_example", "attention, varlen", "chunked loss", "nf4"):
        assert checks[name]["ok"] and checks[name]["error"] > 0
    assert checks["experts' product"]["skipped"] and not checks["dropout"]["ok"]
    failed = [check for check in checks.values() if not check["ok"]]
    assert failed and all(re.search("libcuda|not exact", check["detail"]) for check in failed)


@pytest.mark.real_gpu("Triton's and bitsandbytes' kernels")
def test_every_fast_path_works_on_this_gpu(capsys):
    device, checks = findings(capsys, 0)
    assert device == "cuda" and not checks["liger, norm"]["skipped"]
