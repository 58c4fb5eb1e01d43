"""Lengths that follow from the data, frozen parameters, and the tokens that a run sets."""

import json

import pytest
import transformers as hf
from safetensors.torch import load_file

from isotrain import RunStopped, UserError
from isotrain.compose.compose import compose
from isotrain.config.convert import load_saved
from isotrain.data.batches.order import RowOrder
from isotrain.data.prepare import prepare_data
from isotrain.model.description import describe
from isotrain.model.skeleton import build_skeleton
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from isotrain.training.checkpoint.catalog import checkpoint_paths
from support.adapting import LORA, tiny_meaning, train
from support.corpus import save_records
from support.faults import local_plugin
from support.reference import assert_follows, plain_loop, read_metrics

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS


def saved_steps(folder):
    return [int(path.name.split("-")[1]) for path in reversed(checkpoint_paths(folder))]


def test_the_last_of_the_two_warm_up_keys_wins():
    ratio = compose(["recipe=smollm2", "schedule.warmup_ratio=0.1"]).schedule
    steps = compose(["schedule.warmup_ratio=0.1", "schedule.warmup_steps=4"]).schedule
    warmups = [(schedule.warmup_steps, schedule.warmup_ratio) for schedule in (ratio, steps)]
    assert warmups == [(0, 0.1), (4, None)]


@pytest.mark.parametrize("per_epoch", [1, 2, 3, 7, 50])
def test_each_epoch_has_as_many_marks_as_were_asked_for_and_ends_on_one(per_epoch):
    order = RowOrder(rows=50, global_batch=8, seed=0, shuffle=False)
    for first in (1, 8, 701):
        due = [order.is_due(step, None, per_epoch) for step in range(first, first + 7)]
        assert sum(due) == min(per_epoch, 7) and due[-1]


@pytest.mark.slow
def test_lengths_follow_from_the_data_and_stay_put_when_a_run_grows(tmp_path):
    words = f"run.dir={tmp_path} schedule=constant schedule.warmup_ratio=0.3 eval.per_epoch=2"
    words += " checkpoint.per_epoch=1 checkpoint.keep=all"
    tiny_run(*words.split(), "train.epochs=2")  # of four steps each
    lines = read_metrics(tiny_run(*words.split(), "train.epochs=4").dir)
    warmup = hf.TrainingArguments(tmp_path, warmup_steps=0.3).get_warmup_steps(8)
    assert [line["lr"] for line in lines] == pytest.approx(
        [1e-3 * min(1, done / warmup) for done in range(16)]
    )
    assert load_saved(tmp_path / "config.yaml").schedule.warmup_steps == warmup
    assert [line["epoch"] for line in lines if "eval_loss" in line] == [n / 2 for n in range(1, 9)]
    assert saved_steps(tmp_path) == [4, 8, 12, 16]
    with pytest.raises(UserError, match=r"warmup_ratio: 0\.3 -> 0\.5"):
        tiny_run(*words.split(), "train.epochs=4", "schedule.warmup_ratio=0.5")


@pytest.mark.slow
def test_a_save_on_a_signal_evicts_no_scheduled_one(tmp_path):
    body = """
        import os, signal, time

        @hookimpl
        def after_step(run):
            if run.step in (9, 10, 11):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.1)
    """
    words = [f"run.dir={tmp_path / 'run'}", "checkpoint.every=4", "train.steps=12"]
    words += local_plugin(tmp_path, "stopper", body)
    for expected in ([4, 8, 9], [4, 8, 9, 10], [4, 8, 10, 11]):
        with pytest.raises(RunStopped):
            tiny_run(*words)
        assert saved_steps(tmp_path / "run") == expected
    assert saved_steps(tiny_run(*words).dir) == [8, 12]


def trained_names(*patterns):
    config = compose([f"model.freeze={list(patterns)}", "model.config.num_hidden_layers=11"])
    model = build_skeleton(describe(config.model))
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_a_pattern_matches_whole_parts_of_a_name():
    frozen = trained_names() - trained_names("layers.1")
    assert {name.split(".")[2] for name in frozen} == {"1"} and len(frozen) == 9
    assert trained_names("*", "!model.norm") == {"model.norm.weight"}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["proj"], "'proj' matches no parameter. They have names such as model.embed_tokens"),
        (["*"], "leaves nothing to train"),
        (["!mlp"], "has nothing to take back"),
    ],
)
def test_patterns_that_make_no_sense_are_refused(patterns, message):
    with pytest.raises(UserError, match=message):
        trained_names(*patterns)


@pytest.mark.slow
def test_frozen_parameters_stay_as_they_were_across_layouts(tmp_path):
    meaning = tiny_meaning(tmp_path).but(weight_decay=0.1)
    frozen = "model.freeze=[embed_tokens,layers.0,'layers.1.*.?_proj']"

    def freeze(model):
        for part in (
            model.model.embed_tokens,
            model.model.layers[0],
            model.model.layers[1].self_attn,
        ):
            part.requires_grad_(False)

    train(meaning.but(steps=2), tmp_path / "run", frozen, ZERO_3)
    folder = train(meaning, tmp_path / "run", frozen, PIPELINE).dir  # One stage trains nothing.
    assert_follows(folder, plain_loop(meaning, freeze))


@pytest.mark.slow
def test_freezing_combines():
    layouts = [TENSOR, f"{ZERO_2} plugins.int8.enabled=true plugins.int8.mode=train"]
    found = check_layouts("model.freeze=[q_proj,layers.1.mlp]", layouts=layouts)
    assert found == dict.fromkeys(layouts, "matches")
    adapter = tiny_run("model.freeze=[layers.0]", *LORA.split()).dir / "model/adapter"
    assert {key.split(".")[4] for key in load_file(adapter / "adapter_model.safetensors")} == {"1"}


def prepared(*words):
    config = compose(["data.eval=null", *words])
    model = describe(config.model, config.task)
    return prepare_data(config, model.tokenizer, model.config)


PAIRS = [{"prompt": f"{n}+", "completion": "1"} for n in range(9)]


def test_a_limit_takes_each_training_sources_first_examples_and_reads_no_further(tmp_path):
    first, whole = save_records(tmp_path / "a.jsonl", PAIRS[:3]), tmp_path / "b.jsonl"
    save_records(whole, [*PAIRS, {"prompt": None}])
    held_out, text = save_records(tmp_path / "c.jsonl", PAIRS), tmp_path / "d.txt"
    data = prepared(f"data.train={whole}", f"data.eval={held_out}", "data.limit=3")
    assert data.fingerprint == prepared(f"data.train={first}").fingerprint
    assert len(data.eval[""]) == 9
    text.write_text("word " * 100)
    for limit in (2, 4):
        words = [f"data.train=[{whole},{text}]", "data.seq_len=8", f"data.limit={limit}"]
        assert len(prepared(*words).train) == 2 * limit


def test_prompts_train_too_where_that_means_something(tmp_path):
    words = [f"data.train={save_records(tmp_path / 'a.jsonl', PAIRS)}"]
    assert prepared(*words).train.row(0).labels.tolist() == [-100, -100, 49, 258]
    words.append("data.train_on_prompts=true")
    assert prepared(*words).train.row(0).labels.tolist() == [48, 43, 49, 258]
    with pytest.raises(UserError, match="train_on_prompts is for next-token training"):
        prepared(*words, "task=dpo")


@pytest.mark.slow
def test_the_pad_and_end_tokens_reach_the_rows_and_the_result(tmp_path):
    words = [f"data.train={save_records(tmp_path / 'a.jsonl', PAIRS)}", "model.eos_token=<end>"]
    with pytest.raises(UserError, match=r"<end> is not one of .* 'model\.add_tokens=..<end>"):
        prepared(*words)
    words += ["model.add_tokens=[<end>]", "model.pad_token=<|eos|>"]
    assert prepared(*words).train.row(0).input_ids[-1] == 259
    folder = tiny_run(*words).dir / "model"
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<end>", "<|eos|>")
    assert (generation["eos_token_id"], generation["pad_token_id"]) == (259, 258)
