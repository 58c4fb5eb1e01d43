import functools
import os
import tempfile

import pytest
from hypothesis import settings

import soft_cuda
from isotrain.support import machine
from soft_cuda import startup

settings.register_profile("isotrain", derandomize=True, deadline=None, database=None)
settings.load_profile("isotrain")
pytest.register_assert_rewrite("support")

_CACHE = tempfile.TemporaryDirectory(prefix="isotrain-tests-")
os.environ["ISOTRAIN_CACHE"] = _CACHE.name
# An S3 client without credentials would ask the cloud's metadata service for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run side by side, so idle threads must not spin on the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        # The other tests start more ranks than most machines have GPUs, and expect CPU rounding.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not (machine.cuda_present() or soft_cuda.is_active() or soft_cuda.obstacle()):
        os.environ.update(soft_cuda.environment())
        startup.install()


def pytest_report_header(config):
    if config.option.markexpr == "gpu" and not machine.cuda_present():
        return f"no GPU: {soft_cuda.obstacle() or 'the soft CUDA device stands in for one'}"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("soft_gpu") or item.get_closest_marker("real_gpu"):
            item.add_marker("gpu")


def _has_gpu():
    import torch

    return torch.cuda.is_available()


@functools.cache
def _reaches_hub():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M", "config.json", etag_timeout=20)
    except Exception:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device, and `pytest -m gpu`")
    if (marker := item.get_closest_marker("real_gpu")) and soft_cuda.is_active():
        pytest.skip(f"needs a real GPU, for {marker.args[0]}")
    if item.get_closest_marker("soft_gpu") and not soft_cuda.is_active():
        pytest.skip("needs the soft CUDA device, and `pytest -m gpu`")
    if item.get_closest_marker("hub") and not _reaches_hub():
        pytest.skip("needs the Hugging Face Hub")


@pytest.fixture
def fp32_flash(monkeypatch):
    """The soft device's flash attention takes fp32, which no GPU's does."""
    monkeypatch.setenv("SOFT_CUDA_FP32_FLASH", "1")
