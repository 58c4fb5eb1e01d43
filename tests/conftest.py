import functools
import os
import tempfile

import pytest
from hypothesis import settings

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
    # The other tests start more ranks than most machines have GPUs, and expect CPU rounding.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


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
    if item.get_closest_marker("hub") and not _reaches_hub():
        pytest.skip("needs the Hugging Face Hub")
