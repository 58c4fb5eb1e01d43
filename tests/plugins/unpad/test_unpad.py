import pytest

import isotrain
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, plain_loop
from support.tiny import make_rows, save_model, save_rows


def meaning_of(tmp_path, model_type="llama", **settings):
    model = save_model(tmp_path / "model", model_type, **settings)
    rows = [{**row, "labels": row["input_ids"]} for row in make_rows(14)]
    return Meaning(
        model, save_rows(tmp_path / "rows.jsonl", rows), steps=2, optimizer="sgd", lr=0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "layout"),
    [
        ("mistral", {"sliding_window": 9}, "cluster.devices=2 parallel.zero=3"),
        ("gpt2", {}, "plugins.recompute.enabled=true plugins.recompute.scope=attention"),
        ("llama", {}, "cluster.devices=4 parallel.pipeline=2 parallel.tensor=2"),
        ("llama", {}, "cluster.devices=2 parallel.tensor=2 parallel.sequence=true"),
        ("gemma2", {"sliding_window": 9}, "model.attention=eager"),
        # The joined rows are longer than the model has positions.
        ("gpt2", {"n_positions": 25}, "data.seq_len=25"),
    ],
)
def test_joined_rows_train_as_separate_ones(tmp_path, model_type, settings, layout):
    meaning = meaning_of(tmp_path, model_type, **settings)
    options = ["train.micro_batch=4", *layout.split()]
    run, summary = isotrain.train([*meaning.overrides(), *options, f"run.dir={tmp_path / 'run'}"])
    assert_follows(run, plain_loop(meaning))
    report = summary["plugins"]["unpad"]
    assert report["real_tokens"] <= report["positions_computed"]
    assert report["positions_computed"] < 0.9 * report["baseline"]["positions_computed"]


def test_it_stands_down_for_a_plugin_that_it_does_not_know(tmp_path):
    spy = local_plugin(tmp_path, "spy", "@hookimpl\ndef transform_model(model):\n    pass")
    _, summary = isotrain.train(
        [*meaning_of(tmp_path).overrides(), *spy, f"run.dir={tmp_path / 'run'}"]
    )
    assert "spy may expect" in summary["stood_down"]["unpad"]


def test_it_is_refused_where_examples_would_see_each_other(tmp_path):
    options = ["plugins.unpad.enabled=true", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(isotrain.UserError, match="does not keep the examples of one row apart"):
        isotrain.train([*meaning_of(tmp_path, "bloom").overrides(), *options])
