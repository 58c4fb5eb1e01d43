"""Deferred reduction follows the plain loop, in the least traffic."""

import functools
import inspect

import pytest
import torch

import isotrain
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, plain_loop, read_metrics
from support.tiny import make_rows, save_model, save_rows

reference = functools.cache(plain_loop)
ON = "plugins.deferred_reduce.enabled=true"
OFF = "plugins.deferred_reduce.enabled=false"
SMALL_BUCKETS = "plugins.deferred_reduce.bucket_mb=0.01"

# Counts, below DeepSpeed and the plugin, what a rank hands to reducing collectives in a step.
COUNTER = """
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    ORDER = 1

    class Counter(TorchDispatchMode):
        calls = sent = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.name()
            if name.startswith("c10d::") and ("reduce" in name or "send" in name):
                size = max(leaf.nbytes for leaf in tree_leaves(args) if torch.is_tensor(leaf))
                # Between two ranks, gloo sends as many bytes as a reduction's input holds.
                self.calls += 1
                self.sent += size
            return function(*args, **kwargs or {})

    @hookimpl
    def wrap_step(run):
        run.state("counter")["mode"] = Counter()
        return run.state("counter")["mode"]

    @hookimpl
    def after_step(metrics, run):
        mode = run.state("counter")["mode"]
        metrics.update(calls=mode.calls, sent=mode.sent)
"""


@pytest.fixture(scope="module")
def meanings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    # 16 rows in batches of 7 end each epoch with 2, so that some micro-batches are fillers.
    data = save_rows(folder / "rows.jsonl", make_rows(16))
    return {
        name: Meaning(save_model(folder / name, **settings), data, optimizer="sgd", lr=0.5)
        for name, settings in {"untied": {}, "tied": {"tie_word_embeddings": True}}.items()
    }


def train(meaning, folder, layout, *more):
    common = ["cluster.devices=2", "train.micro_batch=1", f"run.dir={folder}"]
    return isotrain.train([*meaning.overrides(), *common, *layout.split(), *more])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("tied", f"parallel.zero=1 cluster.devices=3 {SMALL_BUCKETS}"),
        ("tied", "parallel.zero=2 plugins.recompute.enabled=true"),
        ("untied", f"parallel.zero=3 cluster.devices=3 {SMALL_BUCKETS}"),
        ("untied", "parallel.zero=2 parallel.offload=optimizer"),
        ("tied", "parallel.zero=3 parallel.offload=all"),
        ("tied", "parallel.zero=1 cluster.devices=4 parallel.tensor=2 parallel.sequence=true"),
    ],
)
def test_follows_the_plain_loop(meanings, tmp_path, model, layout):
    expected = reference(meanings[model])
    assert min(expected.norms) > 0.5, "clipping must be active"
    result = train(meanings[model], tmp_path, f"{ON} {layout}")
    assert_follows(result.dir, expected)
    collectives = result.summary["plugins"]["deferred_reduce"]["collectives_per_step"]
    assert collectives >= 9 if SMALL_BUCKETS in layout else collectives == 1


@pytest.mark.slow
@pytest.mark.parametrize("zero", [2, 3])
def test_one_reduction_of_the_least_bytes_and_a_true_report(meanings, tmp_path, zero):
    meaning = meanings["untied"].but(global_batch=8, steps=2)
    counter = local_plugin(tmp_path, "counter", COUNTER)
    result = train(meaning, tmp_path / "on", f"parallel.zero={zero}", *counter)
    stock = train(meaning, tmp_path / "off", f"parallel.zero={zero} {OFF}", *counter)
    line, stock_line = read_metrics(result.dir)[-1], read_metrics(stock.dir)[-1]
    report, model_bytes = (
        result.summary["plugins"]["deferred_reduce"],
        4 * result.summary["parameters"],
    )
    assert line["calls"] == report["collectives_per_step"] == 1
    assert line["sent"] == report["bytes_sent_per_step"] == model_bytes // 2
    assert report["unsharded_gradient_bytes"] == model_bytes
    assert stock_line["calls"] >= report["baseline"]["reductions_per_step"] == 4
    assert stock_line["sent"] == pytest.approx(report["baseline"]["bytes_sent_per_step"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trained"), [("tied", ""), ("untied", "layers.1.")])
def test_each_stage_of_a_pipeline_reduces_once_to_its_shards(meanings, tmp_path, name, trained):
    """With a tied embedding, and with a first stage that has nothing to train."""
    body = f"""
        @hookimpl
        def transform_model(model):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_({trained!r} in name)
    """

    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)

    meaning, plugin = meanings[name], local_plugin(tmp_path, "freeze", body, mark="MEANING")
    layout = "cluster.devices=4 parallel.pipeline=2 parallel.zero=1"
    result = train(meaning, tmp_path / "run", layout, *plugin)
    assert_follows(result.dir, plain_loop(meaning, freeze))
    assert result.summary["plugins"]["deferred_reduce"]["reductions_per_step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 3])
def test_bf16_adds_up_in_fp32(meanings, tmp_path, zero):
    # In bf16, 256 + 1 is 256: the three small gradients would be lost, and the norm would be 0.
    planted = """
        @hookimpl
        def before_training(run):
            values = iter([256.0, 1.0, 1.0, 1.0, -256.0])
            run.model.model.norm.weight.register_hook(lambda g: torch.full_like(g, next(values)))

        @hookimpl
        def transform_model(model):
            model.requires_grad_(False).model.norm.requires_grad_(True)
    """
    meaning = meanings["untied"].but(global_batch=10, steps=1)
    plugin = local_plugin(tmp_path, "planted", planted, mark="MEANING")
    result = train(meaning, tmp_path / "run", f"parallel.zero={zero} train.precision=bf16", *plugin)
    assert read_metrics(result.dir)[0]["grad_norm"] == pytest.approx(3 * 32**0.5)
    assert result.summary["plugins"]["deferred_reduce"]["bytes_sent_per_step"] == 32


@pytest.mark.slow
def test_bf16_follows_to_its_own_rounding(meanings, tmp_path):
    meaning = meanings["untied"].but(optimizer="adamw", lr=1e-3)
    result = train(meaning, tmp_path, f"{ON} parallel.zero=2 train.precision=bf16")
    assert_follows(result.dir, reference(meaning), loss=5e-3, norm=1e-2, weights=8e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["parallel.zero=2 train.precision=bf16 parallel.offload=optimizer", "parallel.zero=3"],
)
def test_one_ranks_infinite_gradient_skips_the_step_and_leaves_no_trace(meanings, tmp_path, layout):
    planted = """
        @hookimpl
        def before_training(run):
            spoil = lambda g: g / 0 if (run.step, run.rank) == (0, 1) else g
            run.model.model.norm.weight.register_hook(spoil)
    """
    meaning = meanings["untied"].but(global_batch=16, steps=2)
    plugin = local_plugin(tmp_path, "planted", planted)
    result = train(meaning, tmp_path / "run", f"{ON} {layout} train.non_finite=skip", *plugin)
    skipped, taken = read_metrics(result.dir)
    assert skipped["skipped"] and taken["loss"] == skipped["loss"]
    assert taken["grad_norm"] == pytest.approx(reference(meaning).norms[0], rel=1e-2)


@pytest.mark.slow
def test_a_parameter_that_only_some_micro_batches_and_ranks_use(meanings, tmp_path):
    def attach(model):
        """Rows that start with an even token skip the first layer's feed-forward block."""
        mlp, seen = model.model.layers[0].mlp, {}
        forward = mlp.forward
        model.model.embed_tokens.register_forward_pre_hook(lambda _, a: seen.update(ids=a[0]))
        mlp.forward = lambda x: forward(x) if seen["ids"][0, 0] % 2 else x * 0

    body = (
        inspect.getsource(attach) + "    @hookimpl\n    def transform_model(model): attach(model)"
    )
    rows = make_rows(12)
    for number, row in enumerate(rows):
        row["input_ids"][0] = 5 if number in (1, 4, 5, 6, 11) else 4
    data = save_rows(tmp_path / "rows.jsonl", rows)
    meaning = meanings["untied"].but(data=data, global_batch=4, steps=3, weight_decay=0.0)
    plugin = local_plugin(tmp_path, "gated", body, mark="LAYOUT")
    result = train(meaning, tmp_path / "run", f"{ON} parallel.zero=2", *plugin)
    assert_follows(result.dir, plain_loop(meaning, attach))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("mixtral", f"parallel.zero=2 {OFF}"),
        ("mixtral", f"parallel.zero=3 {OFF}"),
        ("mixtral", f"parallel.zero=3 {ON} plugins.recompute.enabled=true"),
        ("olmoe", f"parallel.zero=3 {OFF}"),
    ],
)
def test_ranks_that_route_to_different_experts(tmp_path, model_type, layout):
    experts = "num_local_experts" if model_type == "mixtral" else "num_experts"
    model = save_model(tmp_path / "model", model_type, **{experts: 8}, num_experts_per_tok=1)
    data = save_rows(tmp_path / "rows.jsonl", make_rows(12, shortest=3, longest=3))
    meaning = Meaning(model, data, steps=3, global_batch=4, optimizer="sgd", lr=0.5)
    result = train(meaning, tmp_path / "run", f"{layout} cluster.timeout=120")
    assert_follows(result.dir, plain_loop(meaning))


@pytest.mark.slow
def test_experts_that_are_separate_modules_need_the_plugin_and_whole_weights(tmp_path):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 4, "num_experts": 8}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    sizes |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    sizes |= {"dropout_rate": 0.0, "router_jitter_noise": 0.0}
    model = save_model(tmp_path / "model", "switch_transformers", **sizes)
    data = save_rows(tmp_path / "rows.jsonl", make_rows(8, shortest=3, longest=3))
    meaning = Meaning(model, data, 2, global_batch=4, optimizer="sgd", lr=0.5, weight_decay=0.0)
    assert_follows(train(meaning, tmp_path / "run", "parallel.zero=2").dir, plain_loop(meaning))
    for layout in (f"parallel.zero=2 {OFF}", "parallel.zero=3"):
        with pytest.raises(isotrain.UserError, match="every rank to run the same modules"):
            train(meaning, tmp_path / "refused", layout)


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nccl_follows_the_plain_loop(meanings, tmp_path, zero, precision):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    meaning = meanings["tied"].but(optimizer="adamw", lr=1e-3)
    result = train(meaning, tmp_path, f"{ON} parallel.zero={zero} train.precision={precision}")
    rounding = {} if precision == "fp32" else {"loss": 5e-3, "norm": 1e-2, "weights": 8e-3}
    assert_follows(result.dir, reference(meaning), **rounding)


@pytest.mark.slow
def test_it_names_the_settings_that_it_leaves_unused(meanings, tmp_path, capfd):
    given = "deepspeed.zero_optimization.reduce_bucket_size=1000"
    train(meanings["tied"].but(steps=1), tmp_path, f"parallel.zero=2 {given}")
    assert "so reduce_bucket_size in deepspeed.zero_optimization" in capfd.readouterr().err
