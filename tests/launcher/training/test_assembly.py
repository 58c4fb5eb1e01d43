"""What plugins and users are promised of a rank, in every data-parallel layout."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import isotrain
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, load_model, plain_loop, read_metrics
from support.tiny import make_rows, save_model, save_rows


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return Meaning(save_model(folder / "model"), save_rows(folder / "rows.jsonl", make_rows(14)))


def train(meaning, tmp_path, *overrides):
    return isotrain.train([*meaning.overrides(), f"run.dir={tmp_path / 'run'}", *overrides])


@pytest.mark.slow
def test_flags_hooks_and_wrappers_last_and_no_rank_holds_the_whole_model(meaning, tmp_path):
    plugin = local_plugin(
        tmp_path,
        "change",
        """
        class WithoutKwargs(torch.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def forward(self, input_ids, labels=None, use_cache=None):
                return self.inner(input_ids=input_ids, labels=labels, use_cache=use_cache)

        @hookimpl
        def transform_model(model, run):
            model.model.embed_tokens.weight.requires_grad_(False)
            model.model.layers[1].mlp.register_forward_hook(lambda module, x, y: 2 * y)
            run.state("change")["before"] = sum(not p.is_meta for p in model.parameters())
            return WithoutKwargs(model)

        @hookimpl
        def weights_loaded(model, run):
            if run.purpose == "train":
                held = sum(p.numel() + p.ds_tensor.numel() for p in model.parameters())
                run.state("change")["loaded"] = held

        @hookimpl
        def configure_deepspeed(settings):
            settings["gradient_clipping"] = 0.25

        @hookimpl
        def report(run):
            return run.state("change")
        """,
        mark="MEANING",
    )

    def change(model):
        model.model.embed_tokens.weight.requires_grad_(False)
        model.model.layers[1].mlp.register_forward_hook(lambda module, x, y: 2 * y)

    meaning = meaning.but(optimizer="sgd", lr=0.5)
    run, summary = train(meaning, tmp_path, "cluster.devices=2", "parallel.zero=3", *plugin)
    assert_follows(run, plain_loop(meaning.but(clip=0.25), change))
    assert summary["plugins"]["change"] == {"before": 0, "loaded": summary["parameters"] // 2}


def test_one_rank_may_end_the_run_and_choose_its_result(meaning, tmp_path):
    plugin = local_plugin(
        tmp_path,
        "judge",
        """
        @hookimpl
        def after_step(run):
            if run.rank == 1 and run.step == 1:
                run.choose_checkpoint()
            if run.rank == 1 and run.step == 3:
                run.request_stop()
        """,
    )
    options = ["cluster.devices=2", f"data.eval={meaning.data}", "checkpoint.keep=1", *plugin]
    run, summary = train(meaning.but(steps=9), tmp_path, *options)
    metrics = read_metrics(run)
    assert ["eval_loss" in line for line in metrics] == [False, False, True]
    assert (summary["steps"], summary["model_step"]) == (3, 1)
    expected = plain_loop(meaning.but(steps=1)).weights
    torch.testing.assert_close(load_model(run / "model").state_dict(), expected, atol=1e-4, rtol=0)
    assert train(meaning.but(steps=9), tmp_path, *options).summary == summary

    events = EventAccumulator(str(run / "logs" / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("loss")]
    assert logged == [(line["step"], pytest.approx(line["loss"])) for line in metrics]
    text = "".join(path.read_text() for path in (*run.glob("*.*l"), *run.rglob("*.json")))
    assert str(run) not in text, "a run folder can be moved"


def test_bf16_keeps_the_rotary_frequencies_exact(meaning, tmp_path):
    plugin = local_plugin(
        tmp_path,
        "look",
        """
        @hookimpl
        def report(run):
            return {"inv_freq": run.model.model.rotary_emb.inv_freq}
        """,
    )
    rows = make_rows(1, shortest=2048, longest=2048)
    data = save_rows(tmp_path / "long.jsonl", rows)
    options = ["train.precision=bf16", "parallel.zero=2", "data.seq_len=2048", f"data.eval={data}"]
    run, summary = train(meaning.but(steps=1), tmp_path, *options, *plugin)
    exported = AutoModelForCausalLM.from_pretrained(run / "model")
    assert exported.dtype == torch.bfloat16
    assert summary["plugins"]["look"]["inv_freq"] == exported.model.rotary_emb.inv_freq.tolist()
    loss = exported(**{key: torch.tensor([value]) for key, value in rows[0].items()}).loss
    assert summary["eval_loss"] == pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.slow
def test_a_deepspeed_file_as_trainer_users_keep_it(meaning, tmp_path):
    settings = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e3},
    }
    (file := tmp_path / "ds.json").write_text(json.dumps(settings))
    options = ["cluster.devices=2", f"deepspeed_file={file}"]
    train(meaning.but(steps=2), tmp_path, *options)
    run, summary = train(meaning, tmp_path, *options)
    assert summary["layout"]["zero"] == 3
    assert_follows(run, plain_loop(meaning))
