import pytest

import isotrain
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.testing import tiny_run
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, plain_loop
from support.tiny import make_rows, save_model, save_rows

ON = "plugins.fused_layers.enabled=true"


def meaning_of(tmp_path, model_type="llama", **settings):
    model = save_model(tmp_path / "model", model_type, **settings)
    rows = save_rows(tmp_path / "rows.jsonl", make_rows(14))
    return Meaning(model, rows, steps=3, optimizer="sgd", lr=0.5)


def train(meaning, folder, *words):
    return isotrain.train([*meaning.overrides(), *" ".join(words).split(), f"run.dir={folder}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "layout"),
    [
        # Enough logits for the loss to use the plugin's product.
        ("llama", {"tie_word_embeddings": True, "vocab_size": 20_000}, "train.micro_batch=7"),
        ("qwen3", {"tie_word_embeddings": True}, "cluster.devices=2 parallel.zero=2"),
        ("mistral", {"sliding_window": 9}, "cluster.devices=2 parallel.pipeline=2"),
        ("qwen2", {}, "plugins.recompute.enabled=true plugins.fused_layers.matmul=torch"),
    ],
)
def test_it_follows_the_plain_loop(tmp_path, model_type, settings, layout):
    meaning = meaning_of(tmp_path, model_type, **settings)
    matmul = "plugins.fused_layers.matmul=own"
    run, summary = train(meaning, tmp_path / "run", ON, matmul, "train.micro_batch=3", layout)
    assert_follows(run, plain_loop(meaning))
    report = summary["plugins"]["fused_layers"]
    assert report["fused_passes"] and not report["stock_passes"]
    assert report["matmul"] == ("torch" if "matmul=torch" in layout else "own")
    kept = report["activation_bytes_per_token"]
    # Two inputs, the queries, keys, values and attention's output, its sums, the gate and up.
    assert kept == 4 * (2 * 32 + 32 + 16 + 16 + 32 + 4 + 2 * 72)
    assert kept < 0.6 * report["baseline"]["activation_bytes_per_token"]


@pytest.mark.slow
def test_a_resume_on_two_threads_is_bit_identical(tmp_path):
    meaning = meaning_of(tmp_path, tie_word_embeddings=True)
    layout = f"{ON} cluster.threads=2 plugins.recompute.enabled=true"
    whole = train(meaning, tmp_path / "whole", layout).dir
    train(meaning.but(steps=1), tmp_path / "halves", layout)
    halves = train(meaning, tmp_path / "halves", layout).dir
    curves = [[(m["loss"], m["grad_norm"]) for m in read_metrics(run)] for run in (whole, halves)]
    assert curves[0] == curves[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("gpt2", "", "not of gpt2"),
        ("llama", "model.config.hidden_act=gelu", "silu, not gelu"),
        ("llama", "model.config.attention_dropout=0.1", "attention has no dropout"),
        ("llama", "model.attention=eager", "sdpa attention, not eager"),
        ("llama", "train.precision=bf16", "fp32, not bf16"),
        ("llama", "parallel.zero=3", "parallel.zero=3 gathers"),
        ("llama", "cluster.devices=2 parallel.tensor=2", "parallel.tensor puts"),
        ("llama", "train.compile=true", "train.compile fuses"),
        ("llama", "plugins.nf4.enabled=true", "nf4 has linear layers"),
        ("llama", "plugins.lora.enabled=true plugins.lora.dropout=0.1", "adapters have no dropout"),
    ],
)
def test_it_is_refused_where_it_would_fuse_nothing(tmp_path, model_type, words, reason):
    with pytest.raises(isotrain.UserError, match=f"fused_layers.enabled=true cannot.*{reason}"):
        train(meaning_of(tmp_path, model_type), tmp_path / "run", ON, words)


def test_without_a_compiler_it_stands_down_and_the_run_is_right(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-c++")
    meaning = meaning_of(tmp_path)
    run, summary = train(meaning, tmp_path / "run")
    assert "install g++ or clang++" in summary["stood_down"]["fused_layers"]
    assert_follows(run, plain_loop(meaning))


@pytest.mark.slow
def test_beside_a_plugin_with_a_hook_it_stands_down_or_leaves_that_layer(tmp_path, capfd):
    body = """
        @hookimpl
        def transform_model(model):
            model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output / 2)
    """
    meaning, plugin = meaning_of(tmp_path), local_plugin(tmp_path, "half", body)
    _, summary = train(meaning.but(steps=1), tmp_path / "auto", *plugin)
    assert "half may expect" in summary["stood_down"]["fused_layers"]

    def halve(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output / 2)

    run, summary = train(meaning, tmp_path / "on", ON, *plugin)
    assert_follows(run, plain_loop(meaning, halve))
    report = summary["plugins"]["fused_layers"]
    assert list(report["stock_passes"].values()) == [report["fused_passes"]]
    assert "LlamaMLP has a hook" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("other", ["", "plugins.recompute.enabled=true"])
def test_a_plugins_copy_of_the_model_keeps_its_own_weights(tmp_path, other):
    body = """
        import copy

        def logits(model):
            return model(input_ids=torch.arange(3, 9)[None], use_cache=False).logits

        @hookimpl
        def before_training(run):
            run.state("twin").update(model=copy.deepcopy(run.model), logits=logits(run.model))

        @hookimpl
        def report(run):
            state = run.state("twin")
            models = {"twin": state["model"], "trained": run.model}
            return {k: (logits(m) - state["logits"]).abs().max() for k, m in models.items()}
    """
    meaning = meaning_of(tmp_path, tie_word_embeddings=True)
    twin = local_plugin(tmp_path, "twin", body)
    moved = train(meaning, tmp_path / "run", ON, other, *twin).summary["plugins"]["twin"]
    assert moved["twin"] < 1e-6 and moved["trained"] > 1e-2


def test_a_wrong_kernel_makes_it_stand_down_before_launch(tmp_path):
    body = """
        ORDER = 0

        @hookimpl
        def stand_down():
            from isotrain_plugins.fused_layers.kernels import Kernels

            right = Kernels.attend_backward
            Kernels.attend_backward = lambda *given: [0.99 * grad for grad in right(*given)]
    """
    summary = tiny_run(*local_plugin(tmp_path, "broken", body)).summary
    assert "fails on a small copy of the model" in summary["stood_down"]["fused_layers"]
