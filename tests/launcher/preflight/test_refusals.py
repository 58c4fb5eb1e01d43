"""Mistakes that take the model or DeepSpeed to find are refused before any rank starts."""

from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

import pytest

import isotrain
from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.distributed.deepspeed.settings import check_settings
from isotrain.model.description import describe
from isotrain.preflight import host
from isotrain.preflight.probes.row_isolation import check_rows, check_rows_stay_apart, probe_model
from isotrain.preflight.repeatability import layout_dependence_notes
from isotrain.runtime.job import ModelFacts
from support.faults import local_plugin
from support.reference import Meaning
from support.tiny import make_rows, save_model, save_rows


def test_all_mistakes_come_together_and_nothing_is_written(tmp_path):
    rows = [*make_rows(2), {"input_ids": [3, 97], "labels": [3, 97]}]
    meaning = Meaning(save_model(tmp_path / "model"), save_rows(tmp_path / "rows.jsonl", rows))
    unfit = local_plugin(tmp_path, "unfit", "@hookimpl\ndef stand_down():\n    return 'no fit'")
    mistakes = ["train.precision=fp16", "deepspeed.steps_per_prnt=1", *unfit]
    with pytest.raises(isotrain.UserError) as refusal:
        isotrain.train([*meaning.overrides(), *mistakes, f"run.dir={tmp_path / 'run'}"])
    for cause in ("needs a CUDA GPU", "deepspeed.steps_per_print?", "work here: no fit", "line 3"):
        assert cause in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"zero_optimization": {"overlap_com": True}}, "overlap_com"),
        ({"zero_optimization": {"reduce_bucket_size": "large"}}, "reduce_bucket_size"),
        ({"tensor_parallel": {"autotp_size": 2}}, "Use parallel.tensor"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "NVMe"),
    ],
)
def test_deepspeed_settings_that_would_fail_or_be_ignored(settings, message):
    (problem,) = check_settings(Config(deepspeed=settings))
    assert message in problem


def test_deepspeed_settings_that_work():
    settings = {
        "steps_per_print": 10,
        "wall_clock_breakdown": False,
        "communication_data_type": "fp32",
        "fp16": {"loss_scale": 0, "hysteresis": 2},
        "zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 5e8},
        "flops_profiler": {"enabled": False},
        "comms_logger": {"enabled": False},
        "csv_monitor": {"enabled": False},
    }
    assert check_settings(Config(deepspeed=settings)) == []


def probed(model_type, segmented):
    """The architecture at its library's default size, which the probe must shrink."""
    description = describe(ModelConfig(pretrained=False, config={"model_type": model_type}))
    probe = probe_model(description)
    assert probe is not None
    return check_rows_stay_apart(probe, model_type, segmented)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3", "gemma2", "gpt_neox"])
def test_packing_is_allowed_where_examples_stay_apart(model_type):
    assert probed(model_type, segmented=True) == []


def test_packing_is_refused_where_they_do_not():
    assert probed("bloom", segmented=False) == []
    assert "data.pack=false" in probed("bloom", segmented=True)[0]


def test_a_model_that_sees_the_answer_is_refused():
    assert "sees the ones after it" in probed("bert", segmented=False)[0]


def test_a_model_that_heeds_its_padding_may_only_have_micro_batches_of_one_row():
    probe = probe_model(describe(ModelConfig(pretrained=False, config={"model_type": "llama"})))
    config, data = Config(), SimpleNamespace(segmented=False, longest=8)
    two_rows, one_row = (
        replace(config, train=replace(config.train, micro_batch=n)) for n in (2, 1)
    )
    assert check_rows(probe, "llama", two_rows, data) == []
    probe.lm_head.register_forward_hook(lambda head, args, logits: logits * logits.shape[1])
    assert "length of its neighbours" in check_rows(probe, "llama", two_rows, data)[0]
    assert check_rows(probe, "llama", one_row, data) == []


def test_a_small_disk_is_warned_of(tmp_path, monkeypatch):
    usage = namedtuple("Usage", "free")(2**30)
    monkeypatch.setattr(host.shutil, "disk_usage", lambda path: usage)
    assert host.disk_warning(Config(), tmp_path / "new" / "run", 1_000_000) == []
    assert "has 1 GiB free" in host.disk_warning(Config(), tmp_path / "run", 135_000_000)[0]


@pytest.mark.parametrize(
    ("settings", "device", "attention", "said"),
    [
        ({"model_type": "llama"}, "cuda", "sdpa", None),
        ({"model_type": "gpt2"}, "cpu", "sdpa", None),
        ({"model_type": "gpt2"}, "cuda", "eager", None),
        ({"model_type": "gpt2"}, "cuda", "sdpa", "the masks that fused attention draws"),
        ({"model_type": "opt", "layerdrop": 0.1}, "cpu", "sdpa", "(model.config: layerdrop)"),
    ],
)
def test_a_run_says_what_does_depend_on_the_layout(settings, device, attention, said):
    config = Config(model=ModelConfig(pretrained=False, config=settings))
    config = replace(config, train=replace(config.train, precision="fp32"))
    facts = ModelFacts(1, False, device, 1, attention)
    notes = layout_dependence_notes(config, describe(config.model).config, facts)
    if said:
        assert said in notes[0]
    else:
        assert notes == []
