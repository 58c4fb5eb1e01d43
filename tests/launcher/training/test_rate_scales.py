"""Each parameter moves at its own share of the rate."""

import pytest

from isotrain import UserError
from isotrain.testing import check_layouts
from support.adapting import tiny_meaning, train, weights_at_start
from support.reference import curve_of

pytestmark = pytest.mark.slow

SCALES = "optimizer.layer_decay=0.5 optimizer.lr_scales={mlp:0.1,layers.1.mlp.up_proj:3}"
EXPECTED = {
    "model.embed_tokens.weight": 0.125,
    "model.layers.0.self_attn.q_proj.weight": 0.25,
    "model.layers.0.mlp.up_proj.weight": 0.025,
    "model.layers.1.mlp.up_proj.weight": 1.5,
    "model.norm.weight": 1,
    "lm_head.weight": 1,
}


@pytest.mark.parametrize(
    ("optimizer", "layout"), [("sgd", "parallel.pipeline=2"), ("muon", "parallel.zero=3")]
)
def test_one_step_moves_each_weight_by_its_factor(tmp_path, optimizer, layout):
    meaning = tiny_meaning(tmp_path).but(steps=1, optimizer=optimizer)
    plain = curve_of(train(meaning, tmp_path / "plain").dir).weights
    scaled = curve_of(train(meaning, tmp_path / "run", SCALES, "cluster.devices=2", layout).dir)
    start = weights_at_start(meaning)
    moves = {n: (scaled.weights[n] - start[n]).norm() / (plain[n] - start[n]).norm() for n in start}
    assert {name: moves[name].item() for name in EXPECTED} == pytest.approx(EXPECTED, rel=1e-3)


def test_verify_knows_them_and_a_typo_is_refused(tmp_path):
    layout = "cluster.devices=2 parallel.zero=2"
    assert check_layouts(*SCALES.split(), layouts=[layout]) == {layout: "matches"}
    with pytest.raises(UserError, match="'mpl' matches no parameter"):
        train(tiny_meaning(tmp_path), tmp_path / "run", "optimizer.lr_scales={mpl:2}")
