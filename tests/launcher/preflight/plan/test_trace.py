import pytest
import torch

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.preflight.plan import predict, traced_model
from isotrain.preflight.plan.planning import make_plan
from isotrain.preflight.plan.predict import Planner
from isotrain.support.threads import one_thread
from support.faults import local_plugin
from support.planning import config_only, plan_of, workload_and_layout

RECOMPUTE = ["plugins.recompute.enabled=true"]
GPT2 = {"n_embd": 32, "n_layer": 5, "n_head": 4}
T5 = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 4, "decoder_start_token_id": 0}
FREEZE_BELOW = """
    @hookimpl
    def transform_model(model):
        model.requires_grad_(False)
        model.model.layers[2].requires_grad_(True)
"""
SELECTS_BY_VALUE = """
    @hookimpl
    def transform_model(model):
        def select(module, args, output):
            return output + output[output > 0].sum()

        model.model.layers[1].mlp.register_forward_hook(select)
"""


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


def passes(plan):
    return plan["stages"][0]["passes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes", "more"),
    [
        ("llama", {"tie_word_embeddings": True}, ["data.pack=true"]),
        ("llama", {}, [*RECOMPUTE, "plugins.recompute.every=3"]),
        ("llama", {}, FREEZE_BELOW),
        ("gemma2", {"sliding_window": 16}, []),
        ("mixtral", {"num_local_experts": 4}, []),
        ("gpt2", GPT2, []),
        ("t5", T5, []),
    ],
    ids=["packed", "every third recomputed", "frozen below", "gemma2", "mixtral", "gpt2", "t5"],
)
def test_a_few_fake_layers_stand_for_all_the_real_ones(
    tmp_path, monkeypatch, model_type, sizes, more
):
    if isinstance(more, str):
        more = local_plugin(tmp_path, "freeze", more, "MEANING")
    workload, layout = workload_and_layout([*config_only(tmp_path, model_type, **sizes), *more])
    planner = Planner(workload)
    sampled = planner.predict(layout).stages[0]
    assert planner._fakes

    monkeypatch.setattr(
        traced_model, "representatives", lambda stacks: [*range(sum(map(len, stacks)))]
    )
    whole = Planner(workload, real_on=torch.device("cpu")).predict(layout).stages[0]
    assert sampled.cost.passes.activations > 0
    assert sampled.cost.passes.total == pytest.approx(whole.cost.passes.total, rel=0.01)
    assert sampled.flops == pytest.approx(whole.flops, rel=0.01)


def test_only_three_like_layers_are_traced(tmp_path):
    workload, layout = workload_and_layout([*config_only(tmp_path), *RECOMPUTE])
    model = traced_model.TracedModel(workload, layout, torch.device("cpu"), 0)
    assert model.representatives == [0, 1, 1, 1, 1, 5]


@pytest.mark.slow
def test_attention_with_dropout_keeps_its_scores_only_on_the_cpu(tmp_path):
    model = [*config_only(tmp_path, "gpt2", **GPT2), "cluster.memory_gb=8", "train.precision=bf16"]

    def growth(device):
        short, long = (passes(plan_of([*model, f"data.seq_len={n}"], device)) for n in (256, 1024))
        return long["activations"] / short["activations"]

    assert growth("cuda") == pytest.approx(4, rel=0.05)
    assert growth("cpu") > 12


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_large_output_layer_does_not_lengthen_the_trace(tmp_path, device):
    model = config_only(tmp_path, hidden_size=8192, vocab_size=128256)
    config = compose([*model, "cluster.memory_gb=80", "train.precision=bf16", "data.seq_len=2048"])
    assert make_plan(config, device, top=0).given.stages[0].operations < 20_000


def test_a_model_that_needs_values_is_run_for_real_or_refused(tmp_path, monkeypatch):
    model = config_only(tmp_path)
    selecting = [*model, *local_plugin(tmp_path, "select", SELECTS_BY_VALUE, "MEANING")]
    assert plan_of(selecting)["peak_bytes"] > plan_of(model)["peak_bytes"]
    monkeypatch.setattr(predict, "_MOST_REAL_BYTES", 100_000)
    with pytest.raises(UserError, match="needs real values, and is too large"):
        plan_of(selecting)


def test_planning_leaves_the_random_state_alone(tmp_path):
    model = config_only(tmp_path, "gpt2", **GPT2)
    workload, layout = workload_and_layout(model)
    before = torch.get_rng_state()
    Planner(workload, real_on=torch.device("cpu")).predict(layout)
    assert torch.equal(torch.get_rng_state(), before)


def test_planning_for_a_gpu_leaves_the_cpus_kernels_as_they_were(tmp_path):
    def dropout_kernel():
        return torch.nn.functional.dropout(torch.ones(4, requires_grad=True)).grad_fn.name()

    before = dropout_kernel()
    plan_of([*config_only(tmp_path, "gpt2", **GPT2), "cluster.memory_gb=8"], "cuda")
    assert dropout_kernel() == before == "MulBackward0"
