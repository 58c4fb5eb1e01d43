"""Whole runs: int8 follows float to its rounding, and keeps its result across layouts."""

import shutil

import pytest

import isotrain
from support.adapting import LORA, assert_near, command, tiny_meaning, train
from support.reference import curve_of, plain_loop, read_metrics

FROZEN = f"plugins.int8.enabled=true plugins.int8.outliers=2 {LORA}"
TRAINED = "plugins.int8.enabled=true plugins.int8.mode=train"
RECOMPUTE = "plugins.recompute.enabled=true plugins.recompute.scope=layer"
# A last-bit difference between layouts can move a value to the next integer.
ACROSS_LAYOUTS, FROM_FLOAT = 0.005, 0.03


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    return tiny_meaning(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def frozen(meaning, tmp_path_factory):
    return train(meaning, tmp_path_factory.mktemp("run"), FROZEN, f"data.eval={meaning.data}")


@pytest.mark.slow
def test_lora_over_int8_follows_lora_over_float(meaning, frozen, tmp_path, capsys):
    float_run = train(meaning, tmp_path, LORA).dir
    assert_near(frozen.dir, float_run, meaning, FROM_FLOAT)
    assert curve_of(frozen.dir).losses != curve_of(float_run).losses

    # The float run has no stored outliers, no rows and no tokenizer to calibrate with.
    words = ("eval", float_run, f"data.eval={meaning.data}", "plugins.int8.enabled=true")
    expected = read_metrics(frozen.dir)[-1]["eval_loss"]
    assert command(capsys, *words)[0]["eval_loss"] == pytest.approx(expected, abs=3e-3)


@pytest.mark.slow
def test_the_summary_describes_each_layer(frozen):
    report = frozen.summary["plugins"]["int8"]
    assert report["converted"] == len(report["layers"]) == 14
    assert report["bytes_saved"] == report["fp32_bytes"] - report["bytes"] > 0
    layer = report["layers"]["model.layers.1.mlp.down_proj"]
    assert layer["backend"] == report["backend"] != "dequantised"
    assert 0 < layer["error"] < 0.02
    assert len(layer["outlier_columns"]) == 2


@pytest.mark.slow
def test_frozen_resumes_on_other_layouts(meaning, frozen, tmp_path):
    train(meaning.but(steps=2), tmp_path, FROZEN, RECOMPUTE, "cluster.devices=2 parallel.zero=3")
    layout = "cluster.devices=2 parallel.pipeline=2 plugins.int8.tensor_cores=false"
    report = train(meaning, tmp_path, FROZEN, layout).summary["plugins"]["int8"]
    assert report["backend"] == "plain"
    assert_near(tmp_path, frozen.dir, meaning, ACROSS_LAYOUTS)


@pytest.mark.slow
def test_a_moved_run_evaluates_with_its_stored_outliers(frozen, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("isotrain_plugins.int8.convert.Converter.survey", None)
    (result,) = command(capsys, "eval", shutil.copytree(frozen.dir, tmp_path / "moved"))
    assert result["eval_loss"] == pytest.approx(read_metrics(frozen.dir)[-1]["eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_train_mode_follows_float_and_quantises_once_a_step(tmp_path, capsys):
    meaning = tiny_meaning(tmp_path, "gpt2")
    settings = f"{TRAINED} data.eval={meaning.data} eval.every=1"
    alone = train(meaning, tmp_path / "alone", settings, RECOMPUTE, "train.micro_batch=1")
    # Once before the first step, and once after each update.
    assert alone.summary["plugins"]["int8"]["times_quantised"] == meaning.steps + 1
    actual, expected = curve_of(alone.dir), plain_loop(meaning)
    assert actual.losses == pytest.approx(expected.losses, abs=3e-3)
    assert actual.norms == pytest.approx(expected.norms, rel=FROM_FLOAT)
    assert actual.norms != pytest.approx(expected.norms, rel=1e-5)
    (fresh,) = command(capsys, "eval", alone.dir)
    assert fresh["eval_loss"] == pytest.approx(read_metrics(alone.dir)[-1]["eval_loss"], abs=1e-4)

    train(meaning.but(steps=2), tmp_path / "split", settings, "cluster.devices=2 parallel.zero=3")
    train(meaning, tmp_path / "split", settings, "cluster.devices=2 parallel.zero=2")
    assert_near(tmp_path / "split", alone.dir, meaning, FROM_FLOAT)


@pytest.mark.slow
def test_an_encoder_decoder_in_bf16_with_an_int8_output_layer(tmp_path):
    meaning = tiny_meaning(tmp_path, "t5").but(steps=1)
    settings = "train.precision=bf16 plugins.int8.output_layer=true"
    result = train(meaning, tmp_path / "run", FROZEN, settings)
    report = result.summary["plugins"]["int8"]
    assert report["left_in_float"] == 0
    assert "lm_head" in report["layers"]
    assert curve_of(result.dir).losses == pytest.approx(plain_loop(meaning).losses, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("plugins.int8.skip=[up]", "'up' matches no linear layer"),
        ("plugins.int8.skip=[*]", "leave no layer"),
        ("plugins.int8.targets=[lm_head]", "only with plugins.int8.output_layer=true"),
        ("plugins.int8.backend=triton", "backend=triton cannot be used: it needs a GPU"),
        ("plugins.int8.backend=avx2 plugins.int8.tensor_cores=false", "contradicts"),
        ("plugins.int8.mode=train plugins.int8.outliers=4", "mode=frozen only"),
    ],
)
def test_refusals_come_before_launch(meaning, tmp_path, settings, message):
    with pytest.raises(isotrain.UserError, match=message):
        train(meaning, tmp_path, "plugins.int8.enabled=true", settings)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.real_gpu("its TensorCores")
@pytest.mark.parametrize("mode", [FROZEN, TRAINED])
@pytest.mark.parametrize("backend", ["triton", "bitsandbytes"])
def test_tensor_cores_give_the_plain_result(meaning, tmp_path, mode, backend):
    for name in (backend, "plain"):
        train(meaning, tmp_path / name, mode, f"train.precision=fp32 plugins.int8.backend={name}")
    assert_near(tmp_path / backend, tmp_path / "plain", meaning, FROM_FLOAT)
