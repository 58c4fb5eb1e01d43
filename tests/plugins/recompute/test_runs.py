"""Recompute in whole runs."""

import functools

import pytest

import isotrain
from support.reference import Meaning, assert_follows, assert_identical, curve_of, plain_loop
from support.tiny import make_rows, save_model, save_rows

reference = functools.cache(plain_loop)
DROPOUT = "model.config.attention_dropout=0.1"
FREEZE = """
from isotrain import hookimpl

@hookimpl
def transform_model(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name or "down_proj" in name)
"""


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = save_rows(folder / "rows.jsonl", make_rows(16))
    return Meaning(save_model(folder / "llama"), data, steps=3, optimizer="sgd", lr=0.5)


def train(meaning, folder, layout, scope=None):
    plugin = ["plugins.recompute.enabled=true", f"plugins.recompute.scope={scope}"] if scope else []
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *layout.split(), *plugin])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scope", "layout"),
    [
        ("layer", "cluster.devices=2 parallel.pipeline=2"),
        ("attention", "cluster.devices=2 parallel.zero=1"),
        ("layer", "cluster.devices=2 parallel.zero=2 plugins.deferred_reduce.enabled=false"),
        ("attention", "cluster.devices=2 parallel.zero=3 plugins.deferred_reduce.enabled=false"),
        ("layer", "cluster.devices=2 parallel.zero=3"),
    ],
)
def test_follows_the_plain_loop(meaning, tmp_path, scope, layout):
    result = train(meaning, tmp_path, f"{layout} model.attention=eager", scope)
    assert_follows(result.dir, reference(meaning))
    assert result.summary["layout"]["loss"] == "chunked"
    report = result.summary["plugins"]["recompute"]
    assert 0 < report["share_kept"] < {"layer": 0.12, "attention": 0.95}[scope]
    assert report["second_passes"] >= 2 * meaning.steps


@pytest.mark.slow
def test_frozen_inputs_and_dropout_under_zero_3_are_bit_identical(meaning, tmp_path):
    (tmp_path / "freeze.py").write_text(FREEZE)
    layout = (
        f"{DROPOUT} cluster.devices=2 parallel.zero=3 plugins.freeze.file={tmp_path}/freeze.py "
        "deepspeed.zero_optimization.stage3_param_persistence_threshold=0 "
        "deepspeed.zero_optimization.stage3_max_reuse_distance=0"
    )
    plain = train(meaning, tmp_path / "plain", layout).dir
    assert min(curve_of(plain).norms) > 0
    for scope in ("layer", "attention"):
        assert_identical(train(meaning, tmp_path / scope, layout, scope).dir, plain)


@pytest.mark.slow
def test_dropout_under_tensor_and_sequence_parallelism_is_bit_identical(meaning, tmp_path):
    layout = f"{DROPOUT} cluster.devices=2 parallel.tensor=2 parallel.sequence=true"
    plain = train(meaning, tmp_path / "plain", layout).dir
    assert_identical(train(meaning, tmp_path / "layer", layout, "layer").dir, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("scope", ["layer", "attention"])
def test_cuda_dropout_is_the_same_in_both_passes(meaning, tmp_path, scope):
    layout = f"{DROPOUT} model.attention=eager train.precision=fp32"
    plain = curve_of(train(meaning, tmp_path / "plain", layout).dir)
    assert_follows(train(meaning, tmp_path / scope, layout, scope).dir, plain)
