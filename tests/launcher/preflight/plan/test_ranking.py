import json

import pytest

from support.hosts import Launcher
from support.planning import config_only, plan_of

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.mark.slow
def test_the_proposal_for_70b_on_64_gpus_fits_as_promised(tmp_path):
    cluster = ["cluster.hosts=8", "cluster.devices=8", "cluster.memory_gb=80"]
    given = [*config_only(tmp_path, **LLAMA_70B), *cluster]
    given += ["data.seq_len=4096", "train.global_batch=128"]
    with Launcher(["plan", *given, "--device", "cuda", "--json"]) as command:
        ended = command.wait(600)
    assert ended.status == 0, ended.stderr
    plan = json.loads(ended.stdout)
    assert plan["parameters"] == 70_553_706_496
    assert not plan["fits"] and plan["peak_bytes"] > 16 * plan["parameters"]
    times = [found["relative_step_time"] for found in plan["ranking"]]
    assert len(times) == 5 and times == sorted(times) and times[0] == 1
    assert all(found["peak_bytes"] <= plan["usable_bytes"] for found in plan["ranking"])

    followed = plan_of([*given, *plan["best_overrides"]], "cuda")
    for key in ("fits", "layout", "peak_bytes", "wire_bytes_per_step"):
        assert followed[key] == plan["ranking"][0][key]


@pytest.mark.slow
def test_recompute_is_proposed_only_where_memory_asks_for_it(tmp_path):
    model = [*config_only(tmp_path), "data.seq_len=512", "train.micro_batch=1"]
    roomy = plan_of(model, top=1)
    assert roomy["best_overrides"] == ["train.micro_batch=8"]
    tight = plan_of([*model, f"cluster.memory_gb={0.7 * roomy['peak_bytes'] / 2**30}"], top=1)
    assert not tight["fits"]
    assert "plugins.recompute.enabled=true" in tight["best_overrides"]


def test_a_slower_way_to_run_a_split_is_listed_only_if_it_is_smaller(tmp_path):
    ranking = plan_of([*config_only(tmp_path), "data.seq_len=512"], top=5)["ranking"]
    peaks = [found["peak_bytes"] for found in ranking]
    assert len(peaks) > 1 and peaks == sorted(set(peaks), reverse=True)


@pytest.mark.slow
def test_offloading_is_the_last_resort(tmp_path):
    model = config_only(tmp_path, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)

    def best(gibibytes):
        return plan_of([*model, f"cluster.memory_gb={gibibytes}"], "cuda", top=1)["best_overrides"]

    assert not any("offload" in word for word in best(80))
    assert "parallel.offload=optimizer" in best(6)
    assert best(0.05) is None
