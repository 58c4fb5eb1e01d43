"""Under parallel.tensor, quantised layers keep the whole layer's integers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from isotrain import LayerShare
from isotrain.preflight.probes.split_trial import _SharedState, _ThreadGroup
from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.layers import FrozenLinear, TrainedLinear
from isotrain_plugins.nf4.layers import Nf4Linear
from support.adapting import LORA, assert_near, tiny_meaning, train
from support.faults import local_plugin
from support.planning import plan_of
from support.reference import assert_follows, curve_of

BACKEND = choose(torch.device("cpu")).backend


def layer_of(kind, weight, bias, share=None):
    """Parameters are cut as the split cuts them."""
    dim = 0 if share is None or share.of == "outputs" else 1
    shard = slice(None) if share is None else slice(share.start, share.stop)
    bias = nn.Parameter((bias if dim else bias[shard]).clone())
    if kind == "trained":
        layer = TrainedLinear(nn.Parameter(weight.clone()), bias, BACKEND, two_copies=True)
        layer.weight.data = weight[:, shard].clone() if dim else weight[shard].clone()
    elif kind == "frozen":
        layer = FrozenLinear(weight.shape, lambda: weight, [0, 3], bias, BACKEND)
    else:
        layer = Nf4Linear(weight.shape, lambda: weight, bias)
    if share:
        layer.take_share(share)
    return layer


def passes(layer, x, gradient):
    x = x.clone().requires_grad_()
    output = layer(x)
    return output.detach(), torch.autograd.grad(output, x, gradient)[0]


@pytest.mark.parametrize("of", ["outputs", "inputs"])
@pytest.mark.parametrize("kind", ["frozen", "trained", "nf4"])
@settings(max_examples=8)
@given(st.sampled_from([6, 33, 96, 128, 192]), st.sampled_from([5, 48, 71]), st.integers(2, 3))
def test_the_parts_add_up_to_the_whole_layer(kind, of, inputs, outputs, ranks):
    generator = torch.Generator().manual_seed(inputs + outputs)

    def uneven(*shape):
        """Each part then has a scale of its own, unless it takes the whole layer's."""
        return torch.randn(shape, generator=generator) * torch.linspace(0.2, 3, shape[-1])

    weight, bias, x, gradient = (
        uneven(outputs, inputs) / inputs,
        uneven(outputs),
        uneven(7, inputs),
        uneven(7, outputs),
    )
    meeting = _SharedState(threading.Barrier(ranks, timeout=60))

    def part(rank):
        peers = _ThreadGroup(rank, ranks, meeting)
        cut = peers.cut(1, outputs if of == "outputs" else inputs)
        layer = layer_of(kind, weight, bias, LayerShare(of, cut.start, cut.stop, peers))
        return (
            passes(layer, x, cut.of(gradient))
            if of == "outputs"
            else passes(layer, cut.of(x), gradient)
        )

    with ThreadPoolExecutor(ranks) as pool:
        forward, backward = zip(*pool.map(part, range(ranks)), strict=True)
    joined = (
        (torch.cat(forward, 1), sum(backward))
        if of == "outputs"
        else (sum(forward), torch.cat(backward, 1))
    )
    # One integer off would show as about 1e-2.
    torch.testing.assert_close(
        joined, passes(layer_of(kind, weight, bias), x, gradient), atol=2e-5, rtol=1e-5
    )


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 200}
    return tiny_meaning(
        tmp_path_factory.mktemp("inputs"), attention_bias=True, mlp_bias=True, **sizes
    ).but(lr=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "split"),
    [
        (f"plugins.int8.enabled=true {LORA}", "cluster.devices=4 parallel.pipeline=2"),
        ("plugins.int8.enabled=true", "cluster.devices=2"),
        (
            "plugins.int8.enabled=true plugins.int8.mode=train",
            "cluster.devices=2 parallel.sequence=true",
        ),
    ],
    ids=["lora", "frozen", "train"],
)
def test_an_int8_run_keeps_its_result(meaning, tmp_path, plugin, split):
    whole = train(meaning, tmp_path / "whole", plugin).dir
    train(meaning.but(steps=2), tmp_path / "split", plugin, split, "parallel.tensor=2")
    train(meaning, tmp_path / "split", plugin)
    # At this width, last bits move a frozen run by 0.006 of its change, and float is 0.015 away.
    assert_near(tmp_path / "split", whole, meaning, 0.03 if "train" in plugin else 0.01)


@pytest.mark.slow
def test_a_4_bit_run_keeps_its_result(meaning, tmp_path):
    plugin = f"plugins.nf4.enabled=true {LORA}"
    split = train(meaning, tmp_path / "split", plugin, "cluster.devices=2 parallel.tensor=2")
    assert_follows(split.dir, curve_of(train(meaning, tmp_path / "whole", plugin).dir))


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["int8", "nf4"])
def test_a_plan_gives_each_rank_its_part(meaning, plugin):
    words = [
        *meaning.overrides(),
        *LORA.split(),
        f"plugins.{plugin}.enabled=true",
        "data.seq_len=16",
    ]
    whole, split = (
        plan_of([*words, f"cluster.devices={n}", f"parallel.tensor={n}"])["stages"][0]["passes"][
            "weights"
        ]
        for n in (1, 2)
    )
    assert 0.5 <= split / whole < 0.65


@pytest.mark.slow
def test_a_stage_quantises_only_its_own_layers(meaning, tmp_path):
    body = """
        ORDER = 0

        @hookimpl
        def transform_model(run):
            read, names = run.initial_value, run.state("reads").setdefault("names", [])
            run.initial_value = lambda p: names.append(p.initial_name) or read(p)

        @hookimpl
        def report(run):
            return run.state("reads")
    """
    reads = " ".join(local_plugin(tmp_path, "reads", body))
    split = "cluster.devices=2 parallel.pipeline=2 plugins.nf4.enabled=true"
    names = train(meaning.but(steps=1), tmp_path / "run", LORA, split, reads).summary["plugins"][
        "reads"
    ]["names"]
    assert len(names) == 7 and all("layers.0." in name for name in names)
