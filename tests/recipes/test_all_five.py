"""`recipe=all-five`, on its eight real processes."""

import json

import pytest

import isotrain
from isotrain.cli.main import main
from support.adapting import assert_near
from support.reference import Meaning, assert_follows, plain_loop
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.slow

FIVE = ["recompute", "deferred_reduce", "partial_transfer", "host_split", "int8"]


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 24}
    model = save_model(folder / "model", tie_word_embeddings=True, **sizes)
    return Meaning(model, save_rows(folder / "rows.jsonl", make_rows(16)), optimizer="sgd", lr=0.2)


def words(meaning, folder, *more):
    """The recipe's layout, on a model and rows that the plain loop can read."""
    own = [
        "model.pretrained=true",
        "model.tokenizer=null",
        "data.eval=null",
        "schedule.warmup_steps=0",
    ]
    return ["recipe=all-five", *meaning.overrides(), *own, f"run.dir={folder}", *more]


def test_it_follows_one_process_and_shows_what_each_saved(meaning, tmp_path, capfd):
    assert main(["train", *words(meaning, tmp_path / "eight")]) == 0
    heading, *rows = capfd.readouterr().out.strip().split("\n\n")[-1].splitlines()
    assert heading.split()[-1] == "saved"
    assert {row.split()[0] for row in rows if int(row.split()[-1][:-1]) > 0} >= set(FIVE)
    layout = json.loads((tmp_path / "eight/summary.json").read_text())["layout"]
    assert [layout[key] for key in ("hosts", "devices", "data", "tensor", "pipeline")] == [
        2,
        4,
        2,
        2,
        2,
    ]

    alone = ["cluster.hosts=1", "cluster.devices=1", "parallel={tensor:1,pipeline:1,zero:0}"]
    alone += [f"plugins.{name}.enabled=false" for name in FIVE[:-1]]
    isotrain.train(words(meaning, tmp_path / "one", *alone))
    assert_near(tmp_path / "eight", tmp_path / "one", meaning, 0.03)


def test_without_int8_it_follows_the_plain_loop_across_a_resume(meaning, tmp_path):
    for steps in (2, 4):
        run = isotrain.train(
            words(meaning.but(steps=steps), tmp_path, "plugins.int8.enabled=false")
        )
    assert set(FIVE[:-1]) <= set(run.summary["plugins"])
    assert_follows(run.dir, plain_loop(meaning))
