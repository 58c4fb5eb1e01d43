"""What plugins do to a model lasts through a split."""

import json

import pytest
import torch

from support.faults import local_plugin
from support.reference import assert_follows, curve_of, plain_loop, read_metrics
from support.splits import layout, meanings_in, train


@pytest.fixture(scope="module")
def meaning_of(tmp_path_factory):
    return meanings_in(tmp_path_factory.mktemp("inputs"))


CHANGE = """
def change(model):
    for name, parameter in model.named_parameters():
        # The first and the last stage have nothing to train, and the second has no vector.
        parameter.requires_grad_("layers.1." in name and parameter.dim() == 2)
    model.model.embed_tokens.register_forward_hook(lambda *call: call[-1].tanh() * 3)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 1.1, *inputs[1:]))
        layer.register_forward_hook(lambda *call: call[-1] + 0.01)
        layer.mlp.down_proj.register_forward_hook(lambda *call: (call[-1] * 50).sin())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "split", [layout(pipeline=3, zero=1), layout(tensor=2)], ids=["pipeline", "tensor"]
)
def test_hooks_and_frozen_flags_last(meaning_of, tmp_path, split):
    meaning, scope = meaning_of("untied").but(lr=0.05), {}
    exec(CHANGE, scope)
    hook = "@hookimpl\ndef transform_model(model):\n    change(model)\n"
    plugin = local_plugin(tmp_path, "change", CHANGE + hook, mark="MEANING")
    train(meaning.but(steps=2), tmp_path / "run", *split, *plugin)
    run = train(meaning, tmp_path / "run", *split, *plugin)
    assert_follows(run.dir, plain_loop(meaning, scope["change"]))


@pytest.mark.slow
def test_lora_splits_every_way_at_once(meaning_of, tmp_path):
    meaning, lora = meaning_of("qwen2"), ["plugins.lora.enabled=true", "plugins.lora.rank=3"]
    whole = curve_of(train(meaning, tmp_path / "whole", *lora).dir)
    split = layout(pipeline=2, tensor=2, sequence=True)
    assert_follows(train(meaning, tmp_path / "split", *lora, *split).dir, whole, weights=1e-5)


WATCH = """
import json
from isotrain import transformer_layers

@hookimpl
def transform_model(model, run):
    def note(key, tensor):
        run.state("watch").setdefault(key, []).append(tensor.detach().ne(0).flatten().tolist())

    layer = transformer_layers(model)[0]
    layer.mlp.inner, layer.outer = torch.nn.Dropout(0.5), torch.nn.Dropout(0.5)
    layer.mlp.act_fn.register_forward_hook(lambda *call: layer.mlp.inner(call[-1]))
    layer.mlp.register_forward_hook(lambda *call: layer.outer(call[-1]))
    layer.mlp.inner.register_forward_hook(lambda *call: note("inner", call[-1][0, 0, :30]))
    layer.outer.register_forward_hook(lambda *call: note("outer", call[-1][0, 0]))

@hookimpl
def report(run):
    whole = {n: p.tolist() for n, p in run.model.named_parameters() if "norm" in n}
    seen = {**run.state("watch"), "whole": whole}
    (run.dir / f"seen{run.rank}.json").write_text(json.dumps(seen))
"""


@pytest.mark.slow
@pytest.mark.parametrize("sequence", [False, True])
def test_dropout_differs_between_ranks_only_where_their_values_do(meaning_of, tmp_path, sequence):
    # The MLP's width is odd, so the ranks draw different amounts inside it.
    split, plugin = layout(tensor=2, sequence=sequence), local_plugin(tmp_path, "watch", WATCH)
    run = train(meaning_of("qwen2"), tmp_path / "run", *split, *plugin)
    first, second = (json.loads((run.dir / f"seen{rank}.json").read_text()) for rank in (0, 1))
    assert all(a != b for a, b in zip(first["inner"], second["inner"], strict=True))
    assert (first["outer"] == second["outer"]) != sequence
    assert first["whole"] == second["whole"]
    whole = train(meaning_of("qwen2"), tmp_path / "whole", *plugin)
    norms = [[line["grad_norm"] for line in read_metrics(result.dir)] for result in (run, whole)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


POISON = """
@hookimpl
def before_training(run):
    if run.rank == 1:  # the second tensor rank of the first stage, or the last stage
        weight = next(p for n, p in run.model.named_parameters() if "up_proj" in n)
        weight.register_hook(lambda gradient: gradient * torch.nan if run.step == 1 else gradient)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "precision"),
    [(layout(pipeline=2, tensor=2), "fp32"), (layout(pipeline=2), "bf16")],
    ids=["fp32", "bf16"],
)
def test_one_bad_gradient_makes_every_rank_skip_the_step(meaning_of, tmp_path, split, precision):
    # Every step has the same rows, so the step after the skipped one must repeat its loss.
    meaning = meaning_of("tied").but(global_batch=16, steps=4)
    options = ["train.non_finite=skip", f"train.precision={precision}"]
    run = train(meaning, tmp_path / "run", *split, *options, *local_plugin(tmp_path, "bad", POISON))
    metrics = read_metrics(run.dir)
    assert [bool(line.get("skipped")) for line in metrics] == [False, True, False, False]
    losses = [line["loss"] for line in metrics]
    assert losses[0] > losses[1] == losses[2] > losses[3]
    assert all(torch.isfinite(weight).all() for weight in curve_of(run.dir).weights.values())


def test_a_transfer_may_change_the_type_of_what_crosses(meaning_of, tmp_path):
    body = """
        class Doubled:
            def pack(self, tensor):
                self.packed = getattr(self, "packed", 0) + 1
                return tensor.double().flatten() * 2

            def unpack(self, packed, shape):
                return (packed / 2).float().view(shape)

        @hookimpl
        def stage_transfer(run):
            return run.state("doubled").setdefault("transfer", Doubled())

        @hookimpl
        def report(run):
            return {"packed": run.grid.add_up(run.state("doubled")["transfer"].packed)[0]}
    """
    meaning, plugin = meaning_of("tied").but(steps=2), local_plugin(tmp_path, "doubled", body)
    run = train(meaning, tmp_path / "run", *layout(pipeline=2), "train.micro_batch=7", *plugin)
    assert_follows(run.dir, plain_loop(meaning))
    assert run.summary["plugins"]["doubled"]["packed"] == 4
