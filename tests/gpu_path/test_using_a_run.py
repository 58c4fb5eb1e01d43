"""`generate` and `eval` on one GPU and on two, and generation while a run trains."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import isotrain
from isotrain.model.generation import Decoding, prompt_batches
from isotrain.testing import LAYOUTS, tiny_run
from support.adapting import command
from support.faults import local_plugin
from support.reference import load_model, mean_loss, read_metrics
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.gpu

ROWS = make_rows(12)
# The small model's layers do not fit one device of this size, and all fit two.
TWO_DEVICES = f"cluster.memory_gb={110_000 / 2**30}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("inputs"), {"vocab_size": 259, "num_hidden_layers": 4}
    model = save_model(folder / "base", **sizes, initializer_range=0.3)
    rows = save_rows(folder / "rows.jsonl", ROWS)
    words = [f"model.name={model}", "model.tokenizer=bytes", f"data.train={rows}"]
    words += [f"data.eval={rows}", "data.pack=true", "data.seq_len=64", "train.precision=bf16"]
    return isotrain.train([*words, f"run.dir={folder / 'run'}"])


def test_eval_gives_the_runs_loss_on_one_gpu_and_on_two(run, capsys):
    (alone,) = command(capsys, "eval", run.dir)
    with torch.no_grad():
        expected, _ = mean_loss(load_model(run.dir / "model"), ROWS)
    assert alone["eval_loss"] == pytest.approx(float(expected), rel=5e-3)
    assert alone["eval_loss"] == pytest.approx(run.summary["eval_loss"], rel=1e-3)
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert isotrain.cli.main.main(["eval", str(run.dir), TWO_DEVICES, "--json"]) == 0
    printed = capsys.readouterr()
    assert "on cuda:0" in printed.err and "on cuda:1" in printed.err
    assert "fetched" not in printed.err and json.loads(printed.out) == pytest.approx(alone)


def test_samples_follow_the_seed_on_one_gpu_and_on_two(run, capsys):
    asked = ("generate", run.dir, "--prompt", "a", "--max-tokens", 8, "--temperature", 1)
    first, other = (command(capsys, *asked, "--seed", seed) for seed in (1, 2))
    assert command(capsys, *asked, "--seed", 1, TWO_DEVICES) == first != other


@pytest.mark.soft_gpu
@pytest.mark.parametrize(("full", "used"), [(False, [0]), (True, [1])])
def test_generate_touches_only_the_first_gpu_that_has_room(run, full, used):
    script = f"""
import torch
from isotrain.cli.main import main

def free_and_total(number, real=torch.cuda.mem_get_info):
    if {full} and number == 0:
        raise RuntimeError("CUDA error: out of memory")
    return real(number)

torch.cuda.mem_get_info = free_and_total
assert main(["generate", "{run.dir}", "--prompt", "a", "--max-tokens", "2", "--json"]) == 0
print([number for number in range(8) if torch._C._cuda_hasPrimaryContext(number)])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert json.loads(printed.splitlines()[-1]) == used


def test_short_prompts_go_in_larger_batches():
    def sizes(length, device):
        prompts = [SimpleNamespace(ids=[1] * length, images=(), room=None)] * 70
        ((_, batches),) = prompt_batches(prompts, Decoding(max_tokens=128), torch.device(device))
        return max(map(len, batches))

    assert [sizes(length, "cuda") for length in (50, 896, 4000)] == [64, 16, 8]
    assert sizes(50, "cpu") == 8


def test_zero_3_gathers_each_weight_once_for_all_the_tokens(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    body = """
        from isotrain import generate_texts

        @hookimpl
        def after_step(metrics, run):
            weight, whole = run.model.model.layers[0].mlp.up_proj.weight, []
            look = lambda *_: whole.append(weight.numel() > 0)
            with run.model.lm_head.register_forward_hook(look):
                generate_texts(run, ["a"], 4)
            metrics |= {"kept": all(whole), "freed": weight.numel() == 0}
    """
    job = [*LAYOUTS[2].split(), "train.precision=fp32"]
    lines = read_metrics(tiny_run(*job, *local_plugin(tmp_path, "speaker", body)).dir)
    assert all(line["kept"] and line["freed"] for line in lines)
    silent = read_metrics(tiny_run(*job).dir)
    assert [line["loss"] for line in lines] == [line["loss"] for line in silent]
