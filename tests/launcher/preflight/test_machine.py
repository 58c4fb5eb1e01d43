"""What a run makes of this host's GPUs and memory."""

import pytest
import torch

from isotrain.compose.compose import compose
from isotrain.preflight import host
from isotrain.support.devices import configure_device
from isotrain.support.machine import memory_limits


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr(host, "nvidia_present", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)


def test_a_driver_that_is_too_old_is_refused(unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (problem,) = host.check_machine(compose([]), "cpu")
    assert "CUDA 13.0 or later" in problem and 'CUDA_VISIBLE_DEVICES=""' in problem


def test_a_cpu_build_warns_and_is_refused_only_in_a_job_with_gpus(unusable_gpu, monkeypatch):
    assert host.check_machine(compose([]), "cpu") == []
    assert host.device_notes(compose([]), "cpu")[0].startswith(
        "Warning: this run trains on the CPU"
    )
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    assert "built for CPUs" in host.check_machine(compose([]), "cpu")[0]


def test_idle_gpus_and_a_slow_optimizer_are_mentioned(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    config = compose(["optimizer=adamw_8bit", "parallel.zero=2", "parallel.offload=optimizer"])
    idle, slow = host.device_notes(config, "cuda")
    assert "1 of 8 GPUs" in idle and "runs on the CPU" in slow


def test_a_gpu_does_not_take_cudnns_attention():
    torch.backends.cuda.enable_cudnn_sdp(True)
    configure_device(torch.device("cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_jobs_memory_limit_is_found_below_the_root(tmp_path):
    for folder, files in {
        "slurm/job": {"memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 20"},
        "slurm/job/step": {"memory.max": "max"},
        "memory/old": {"memory.limit_in_bytes": "500", "memory.stat": "total_rss 7\ntotal_cache 9"},
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    assert list(memory_limits(tmp_path, "0::/slurm/job/step")) == [(1000, 320)]
    assert list(memory_limits(tmp_path, "4:memory:/old")) == [(500, 7)]
