"""A few of the benchmark's comparisons, which fail when the engine moves away from its model."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import soft_cuda

BENCHMARK = Path(__file__).parents[4] / "benchmarks" / "plan_accuracy.py"
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the meter needs g++")


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    bench = SimpleNamespace(**runpy.run_path(str(BENCHMARK)))
    folder = tmp_path_factory.mktemp("accuracy")
    meter, data = bench.build_meter(folder), bench.write_rows(folder / "rows.jsonl", 48, 256)

    def predicted_and_measured(layout, run_folder):
        overrides = [*bench.overrides_for("llama", SIZES, data, 48, 256), *layout.split()]
        plan = bench.predicted(overrides)
        return bench.compare(plan, bench.measured([*overrides, *meter], run_folder, plan))

    return predicted_and_measured


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "cluster.devices=2 parallel.zero=2 plugins.deferred_reduce.enabled=false",
        "cluster.devices=2 parallel.zero=3 plugins.recompute.enabled=true",
        "cluster.devices=4 parallel.pipeline=2 parallel.tensor=2",
        "cluster.devices=4 parallel.pipeline=2 parallel.zero=1",
    ],
)
def test_a_run_uses_the_memory_and_traffic_of_its_plan(compare, layout, tmp_path):
    figures = compare(layout, tmp_path)
    assert figures.keys() == {"peak_bytes", "wire_bytes_per_step"}
    for name, (predicted, measured) in figures.items():
        assert predicted == pytest.approx(measured, rel=0.1), name


@pytest.mark.gpu
def test_a_gpu_run_uses_the_memory_of_its_plan(tmp_path):
    bench = SimpleNamespace(**runpy.run_path(str(BENCHMARK)))
    # On a GPU, a small model would be lost among the libraries' own workspaces.
    width = 256 if soft_cuda.is_active() else 1024
    sizes = SIZES | {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": 16,
    }
    data = bench.write_rows(tmp_path / "rows.jsonl", width)
    overrides = bench.overrides_for("llama", sizes, data, width)
    meter = f"plugins.meter.file={BENCHMARK.parent / 'meter' / 'plugin.py'}"
    if soft_cuda.is_active():  # Liger cannot run there, and a plan would count on it.
        overrides.append("plugins.liger.enabled=false")
    overrides += ["train.precision=bf16", "train.packed_attention=varlen"]
    planned = bench.predicted(overrides)
    measured = bench.measured([*overrides, meter], tmp_path / "run", planned)
    assert planned["device"] == "cuda"
    assert planned["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.1)
