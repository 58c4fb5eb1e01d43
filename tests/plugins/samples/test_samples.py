import functools

import pytest
import torch
from transformers import AutoTokenizer

from isotrain import RunStopped, UserError
from isotrain.testing import tiny_run
from support.faults import local_plugin, stop_after
from support.reference import load_model, read_metrics

ON = ("plugins.samples.enabled=true", "plugins.samples.prompts=['3 4','17 18 19']")
SHORT = ("plugins.samples.max_tokens=6", "eval.every=2", "train.steps=4", "optimizer.lr=1e-2")
WARM = "plugins.samples.temperature=0.9"


def texts(run):
    lines = [line for line in read_metrics(run.dir) if "samples" in line]
    return {line["step"]: [sample["text"] for sample in line["samples"]] for line in lines}


@functools.cache
def on_one_rank():
    return texts(tiny_run(*ON, *SHORT, WARM))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ["model.config.attention_dropout=0.3"],
        ["model.config.model_type=t5", "model.config.d_ff=64", "model.config.d_kv=8"],
    ],
)
def test_the_text_is_what_the_exported_model_writes(model):
    run = tiny_run(*ON, *SHORT, *model)
    exported, tokenizer = (
        load_model(run.dir / "model"),
        AutoTokenizer.from_pretrained(run.dir / "model"),
    )
    for sample in run.summary["plugins"]["samples"]["samples"]:
        ids = tokenizer(sample["prompt"], add_special_tokens=exported.config.is_encoder_decoder)
        output = exported.generate(torch.tensor([ids.input_ids]), max_new_tokens=6)[0]
        new = output[1 if exported.config.is_encoder_decoder else len(ids.input_ids) :]
        assert sample["text"] == tokenizer.decode(new[new != tokenizer.eos_token_id]) != ""
    assert list(texts(run)) == [2, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.zero=3 deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
        "parallel.tensor=2",
    ],
)
def test_a_split_and_resumed_run_samples_the_same_text(layout, tmp_path):
    words = [*ON, *SHORT, WARM, "cluster.devices=2", *layout.split(), f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(RunStopped):
        tiny_run(*words, *stop_after(tmp_path, 3))
    assert texts(tiny_run(*words)) == on_one_rank()
    assert len({text for step in on_one_rank().values() for text in step}) == 4


@pytest.mark.slow
def test_training_is_not_disturbed(tmp_path):
    watcher = """
        ORDER = 1000

        @hookimpl
        def after_step(metrics, run):
            metrics["draw"] = torch.rand(()).item()
            metrics["training"] = [module.training for module in run.model.modules()]
    """
    words = [*SHORT[1:], "model.config.attention_dropout=0.3"]
    words += local_plugin(tmp_path, "watcher", watcher)
    plain, sampled = (
        read_metrics(tiny_run(*words, *more).dir) for more in ((), (*ON, SHORT[0], WARM))
    )
    for key in ("loss", "grad_norm", "draw", "training"):
        assert [line[key] for line in sampled] == [line[key] for line in plain]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plugins.samples.prompts=[]", "has no prompt"),
        ("data.eval=null", "Set data.eval"),
        ("cluster.devices=2 parallel.pipeline=2", "under parallel.pipeline"),
        ("cluster.devices=2 parallel.tensor=2 parallel.sequence=true", "under parallel.sequence"),
        (f"plugins.samples.prompts=[{'x' * 2048}]", "plugins.samples.prompts: .*no room"),
    ],
    ids=["no prompt", "no evaluation", "pipeline", "sequence", "long prompt"],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        tiny_run(*ON, *words.split())
