"""A step of the 8B LoRA recipe, at its real size, on CUDA tensors that have no values."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.planning import LLAMA_8B, config_only

pytestmark = pytest.mark.slow

pytest.importorskip("liger_kernel")

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    compiler, folder = os.environ.get("CXX", "g++"), tmp_path_factory.mktemp("phantom")
    if torch.version.cuda or not shutil.which(compiler):
        pytest.skip("needs a CPU build of torch, and a C++ compiler")
    root, library = Path(torch.__file__).parent, folder / "phantom_gpu.so"
    paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}"]
    build = [compiler, "-std=c++20", "-shared", "-fPIC", HERE / "phantom_gpu.cpp", *paths]
    subprocess.run([*build, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    recipe = ["recipe=llama3-8b-lora", *config_only(folder / "model", **LLAMA_8B)]

    def step(*overrides):
        words = [*recipe, "cluster.memory_gb=80", *overrides]
        done = subprocess.run(
            [sys.executable, HERE / "fake_step.py", library, *words], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return step


def test_it_never_waits_for_the_gpu_and_holds_no_square(step):
    found = step("plugins.recompute.share=0.25")
    assert found["parameters"] > 8e9
    assert {"lora", "liger", "recompute", "unpad"} <= set(found["plugins"])
    assert found["gradients"] == ["cuda:0 torch.bfloat16"]
    assert found["waits"] == found["squares"] == []
    # In each of four micro-batches, a quarter of the layers run twice.
    assert (found["attention"], found["varlen_calls"]) == ("varlen", 4 * (32 + 8))
    assert len(found["kernels"]) == 5


def test_nor_does_dpo(step):
    found = step("task=dpo", "plugins.recompute.share=1.0", "model.config.num_hidden_layers=1")
    assert found["waits"] == found["squares"] == [] and found["varlen_calls"] == 4


def test_nor_does_distillation(step, tmp_path):
    config_only(tmp_path / "teacher", **LLAMA_8B | {"num_hidden_layers": 2})
    words = ["task=distill", f"task.teacher={tmp_path / 'teacher'}"]
    found = step(*words, "plugins.recompute.share=1.0", "model.config.num_hidden_layers=1")
    assert found["waits"] == found["squares"] == [] and found["varlen_calls"] == 4 * (2 + 2)


def test_the_watch_sees_both_where_attention_has_masks(step):
    found = step("train.packed_attention=mask", "model.config.num_hidden_layers=1")
    assert found["waits"] and [1, 1, 2051, 2051] in found["squares"]
