import pytest

from isotrain import PluginError
from isotrain.compose.compose import compose
from isotrain.preflight.plan.planning import host_needs
from support.faults import local_plugin
from support.planning import config_only, plan_of

STOCK = "plugins.deferred_reduce.enabled=false"
GPUS = ["cluster.devices=4", "cluster.memory_gb=8", "train.global_batch=16", STOCK]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero", "weights", "optimizer", "wire"),
    [(0, 2, 12, 2), (1, 2, 3, 3), (2, 2, 3, 2 * 2 + 1), (3, 0.5, 3, 2 * 2)],
)
def test_zero_shards_state_and_sends_what_theory_says(model, zero, weights, optimizer, wire):
    whole = "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
    plan = plan_of([*model, *GPUS, f"parallel.zero={zero}", "train.micro_batch=2", whole], "cuda")
    count, held = plan["parameters"], plan["stages"][0]["passes"]
    assert plan["precision"] == "bf16"
    assert held["weights"] == pytest.approx(weights * count, rel=0.01)
    assert held["optimizer"] == pytest.approx(optimizer * count, rel=0.01)
    assert plan["wire_bytes_per_step"] == pytest.approx(wire * 3 * 2 * count, rel=0.01)


def test_offloading_moves_state_to_the_host_only_on_a_gpu(model):
    layout = [*model, *GPUS, "parallel.zero=2", "parallel.offload=optimizer"]
    gpu, cpu = (plan_of(layout, device)["stages"][0] for device in ("cuda", "cpu"))
    assert gpu["passes"]["optimizer"] == cpu["offloaded_bytes"] == 0
    assert gpu["offloaded_bytes"] > cpu["passes"]["optimizer"] > 0


def test_early_stages_hold_more_micro_batches(model):
    plan = plan_of([*model, "cluster.devices=3", "parallel.pipeline=3", "train.micro_batch=1"])
    first, middle, last = plan["stages"]
    assert plan["pipeline_bubble"] == pytest.approx(2 / (2 + 8))
    assert [*first["layers"], *middle["layers"], *last["layers"]] == list(range(6))
    per_layer = [s["passes"]["activations"] / len(s["layers"]) for s in (first, middle)]
    assert per_layer[0] / per_layer[1] == pytest.approx(3 / 2, rel=0.1)
    assert first["passes"]["logits"] == 0
    assert first["sent_bytes"] == {"next_stage": 8 * 64 * 64 * 4}


def test_a_plugin_amends_the_plan_through_its_hook(model, tmp_path):
    body = """
        from isotrain import Traffic

        @hookimpl
        def estimate(cost, run):
            cost.passes.buffers += 1e9 + cost.micro_batches
            cost.traffic["gossip"] = Traffic("data", cost.trained * run.grid.data_ranks)
    """
    layout = [*model, "cluster.hosts=2", "cluster.memory_gb=0.5"]
    plain, amended = plan_of(layout), plan_of([*layout, *local_plugin(tmp_path, "hog", body)])
    assert plain["fits"] and not amended["fits"]
    assert amended["peak_bytes"] - plain["peak_bytes"] == 10**9 + 2
    added = amended["wire_bytes_between_hosts"] - plain["wire_bytes_between_hosts"]
    assert added == 2 * 2 * plain["parameters"]


@pytest.mark.parametrize(
    "line", ["cost.update.weights = -1", "cost.traffic['gradients'].along = 'hosts'", "1 / 0"]
)
def test_a_faulty_estimate_is_blamed_on_its_plugin(model, tmp_path, line):
    faulty = local_plugin(tmp_path, "faulty", f"@hookimpl\ndef estimate(cost):\n    {line}")
    with pytest.raises(PluginError, match="Plugin faulty failed in estimate"):
        plan_of([*model, *faulty])


def test_a_measured_cpu_keeps_room_for_a_checkpoint(model):
    adam, sgd = (plan_of([*model, f"optimizer={name}"]) for name in ("adamw", "sgd"))
    assert sgd["usable_bytes"] - adam["usable_bytes"] == 8 * adam["parameters"]


def test_a_hosts_needs_are_planned_without_flash_attention(model):
    layout = [*model, "cluster.devices=2", "parallel.zero=1"]
    needs = host_needs(compose([*layout, "model.attention=flash_attention_2"]))
    assert needs.checkpoint_bytes == 12 * plan_of(layout)["parameters"]


def test_a_transform_that_needs_weights_is_left_out_and_named(model, tmp_path):
    body = """
        @hookimpl
        def transform_model(model, run):
            model.lm_head.requires_grad_(False)
            run.initial_value(model.lm_head.weight)
    """
    plan = plan_of([*model, *local_plugin(tmp_path, "prune", body, "MEANING")])
    (note,) = plan["notes"]
    assert "prune" in note and "no weights" in note
    unfused = plan_of([*model, "plugins.fused_layers.enabled=false"])  # as beside that plugin
    assert plan["peak_bytes"] == unfused["peak_bytes"]


def test_a_failure_that_leaving_a_transform_out_cannot_avoid_is_raised(model, tmp_path):
    asks = """
        from isotrain import hookspec

        @hookspec
        def sparsity(): ...

        @hookimpl
        def transform_model(run):
            run.hook.sparsity()
    """
    answers = "@hookimpl\ndef sparsity():\n    1 / 0"
    plugins = [*local_plugin(tmp_path, "asks", asks), *local_plugin(tmp_path, "answers", answers)]
    with pytest.raises(PluginError, match="Plugin answers failed in sparsity"):
        plan_of([*model, *plugins])


def test_a_deepspeed_setting_of_unknown_effect_is_named(model):
    plan = plan_of([*model, *GPUS, "deepspeed.zero_optimization.contiguous_gradients=false"])
    assert "deepspeed.zero_optimization.contiguous_gradients" in plan["notes"][0]
