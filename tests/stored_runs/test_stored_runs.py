"""Run folders of every released format must open. Never change or rewrite one.

Each holds `run/`, stopped at step 3 of 6, the `chats.jsonl` that it trains on, and the metrics of
the same run left uninterrupted. Most hold the `command.txt` that began them, and their `base/`.
`python tests/stored_runs/test_stored_runs.py format-N` adds one.

Those of format 1 began under `model.rules=1`, unless their names say 2. These have what today's
rules would take otherwise:

    chats            labels of replies
    adam8bit         moments in fp32, a rotary override that reset theta, and a dropped output layer
    mixture          experts that LoRA and int8 left alone
    tower            a tower that got adapters
    tower-left-out   a class without the tower
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from bitsandbytes.functional import create_dynamic_map
from safetensors.torch import load_file, save_file

import isotrain
from isotrain import UserError
from isotrain.cli.main import main
from isotrain.training.checkpoint.catalog import FORMAT_VERSION, read_checkpoint
from isotrain.training.checkpoint.reader import CheckpointReader

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("format-*"))
ONE_RANK = ["cluster.devices=1", "parallel.tensor=1", "parallel.zero=0"]
RESUME = ["recipe=run/config.yaml", "run.dir=run", *ONE_RANK]
OTHER_ROWS = "format-1-chats"
# Its moments are rounded once more, into other blocks.
TOLERANCES = {"format-1-adam8bit": 2e-2}

each_run = pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda stored: monkeypatch.chdir(shutil.copytree(HERE / stored, tmp_path / "copy"))


def metrics(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_goes_on(stored):
    resumed, expected = metrics("run/metrics.jsonl"), metrics("uninterrupted.jsonl")
    assert resumed[:3] == metrics(stored / "run" / "metrics.jsonl"), "it must not start over"
    keys = ["step", "lr"]
    keys += ["tokens", "loss", "grad_norm", "eval_loss"] * (stored.name != OTHER_ROWS)
    for key in keys:
        assert [line.get(key, 0) for line in resumed] == pytest.approx(
            [line.get(key, 0) for line in expected], rel=TOLERANCES.get(stored.name, 1e-4)
        )


def test_every_released_format_is_stored():
    def format_of(stored):
        checkpoint = read_checkpoint(max(stored.glob("run/checkpoints/step-*")))
        model = yaml.safe_load((stored / "run/config.yaml").read_text())["model"]
        version = checkpoint.manifest["format_version"]
        return version, model.get("rules", 1 if version == 1 else None)

    assert set(map(format_of, STORED)) == {(1, 1), (1, 2), (FORMAT_VERSION, None)}


@each_run
def test_it_evaluates_generates_and_exports_without_being_changed(stored, enter, capsys):
    enter(stored)
    before, recorded = contents("run"), metrics("run/metrics.jsonl")[2]
    assert main(["eval", "run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    if stored.name != OTHER_ROWS:
        assert found["eval_loss"] == pytest.approx(recorded["eval_loss"], rel=1e-5)

    in_float = ["plugins.int8.enabled=false"]  # as the export is
    words = ["--prompt", "Count to 3: ", "--raw", "--max-tokens", "4", "--json", *in_float]
    assert main(["generate", "run", *words]) == 0
    generated = json.loads(capsys.readouterr().out)["token_ids"]
    assert main(["export", "run", "exported"]) == 0
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        "exported", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    prompt = transformers.AutoTokenizer.from_pretrained("exported")("Count to 3: ").input_ids
    logits = model(torch.tensor([prompt + generated])).logits[0, len(prompt) - 1 : -1]
    assert generated and logits.argmax(-1).tolist() == generated
    assert contents("run") == before


@pytest.mark.slow
@each_run
def test_it_resumes_from_its_own_config_and_keeps_its_files(stored, enter, capsys):
    enter(stored)
    checkpoints, config = contents("run/checkpoints"), Path("run/config.yaml").read_bytes()
    isotrain.train(RESUME)
    said = capsys.readouterr().err
    assert_goes_on(stored)
    assert contents("run/checkpoints").items() >= checkpoints.items()
    is_former = stored.name.startswith("format-1")
    assert not is_former or Path("run/config-0.1.yaml").read_bytes() == config
    assert ("under today's rules" in said) == (is_former and "rules-2" not in stored.name)
    assert ("the rows of the training data differ" in said) == (stored.name == OTHER_ROWS)

    isotrain.train([*RESUME, "train.steps=7"])
    assert "today's" not in capsys.readouterr().err
    assert main(["export", "run", "third", "--step", "6"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", [one for one in STORED if (one / "command.txt").exists()], ids=lambda path: path.name
)
def test_its_command_resumes_it_on_another_layout_and_then_extends_it(stored, enter):
    enter(stored)
    words = [word for word in Path("command.txt").read_text().split() if "formerly" not in word]
    isotrain.train([*words, "run.dir=run", "cluster.devices=2", "parallel.zero=2"])
    assert_goes_on(stored)
    assert isotrain.train([*words, "run.dir=run", "train.steps=7"]).summary["steps"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["format-1", "format-1-rules-2-dpo"])
def test_a_copy_of_its_config_repeats_it(stored, enter):
    enter(stored)
    shutil.copyfile("run/config.yaml", "mine.yaml")
    isotrain.train(["recipe=mine.yaml", "run.dir=again", *ONE_RANK])
    found, expected = metrics("again/metrics.jsonl"), metrics("uninterrupted.jsonl")
    assert found[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5) and len(found) == 6


def test_compare_shows_no_former_key(capsys):
    runs = [str(HERE / name / "run") for name in ("format-1", "format-1-rules-2-dpo", "format-2")]
    assert main(["compare", *runs]) == 0
    shown = capsys.readouterr().out
    assert "dpo" in shown and "model.rules" not in shown and "data.task" not in shown


def add_a_record():
    path = Path("chats.jsonl")
    path.write_text(path.read_text() + path.read_text().splitlines()[0].replace("1", "one") + "\n")


@pytest.mark.slow
def test_changed_data_is_refused_once_a_migrated_run_has_saved(enter):
    enter(OTHER_ROWS)
    isotrain.train(RESUME)
    add_a_record()
    with pytest.raises(UserError, match=r"the content of the \w+ data has changed"):
        isotrain.train([*RESUME, "train.steps=7"])


def test_changed_data_is_refused_at_once_in_todays_format(enter):
    enter("format-2")
    add_a_record()
    with pytest.raises(UserError, match=r"the content of the \w+ data has changed"):
        isotrain.train(RESUME)


def test_changed_data_does_not_get_a_finished_runs_model(enter):
    enter("format-1-rules-2-lora")
    add_a_record()
    with pytest.raises(UserError, match=r"the content of the \w+ data has changed"):
        isotrain.train([*RESUME, "train.steps=3"])


def test_the_migration_lets_no_other_change_through(enter):
    enter("format-1-adam8bit")
    with pytest.raises(UserError, match=r"model\.config\.rope_scaling\.factor: None -> 4"):
        isotrain.train([*RESUME, "model.config.rope_scaling.factor=4"])
    weights = load_file("base/model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, "base/model.safetensors")
    with pytest.raises(UserError, match="the content of the model has changed"):
        isotrain.train(RESUME)


@pytest.mark.slow
def test_8_bit_adams_moments_are_rounded_into_todays_blocks(enter):
    """The second moment can only grow from its decayed value, apart from rounding."""
    enter("format-1-adam8bit")
    isotrain.train([*RESUME, "train.steps=4"])
    before, after = (
        CheckpointReader(read_checkpoint(Path(f"run/checkpoints/step-0000000{step}")))
        for step in (3, 4)
    )
    name, levels = "model.embed_tokens.weight", create_dynamic_map(signed=False)
    scales = after.scales()[name][1].repeat_interleave(256)[: 259 * 16]
    found = levels[after.whole(name, "state2").flatten().long()] * scales
    decayed = 0.999 * before.whole(name, "exp_avg_sq").flatten()
    assert decayed.max() > 0 and (found >= 0.9 * decayed - 1e-3 * scales).all()


def store(folder):
    folder.mkdir()
    os.chdir(folder)
    with Path("chats.jsonl").open("w") as file:
        for count in range(1, 15):
            answer = " ".join(map(str, range(1, count + 1)))
            print(json.dumps({"prompt": f"Count to {count}: ", "completion": answer}), file=file)
    sizes = "hidden_size:16,intermediate_size:24,num_hidden_layers:1,num_attention_heads:2"
    run = [f"model.config={{{sizes}}}", "data.train=chats.jsonl", "data.eval=0.2"]
    run += ["train.global_batch=5", "schedule.warmup_steps=2", "schedule.decay_steps=6"]
    run += ["eval.every=3", "run.sample=null", "run.tensorboard=false"]
    Path("command.txt").write_text(" ".join([*run, "train.steps=6"]) + "\n")
    isotrain.train([*run, "train.steps=6", "run.dir=whole"])
    Path("whole/metrics.jsonl").rename("uninterrupted.jsonl")
    # Both kinds of piece: tensor-parallel cuts, and ZeRO's ranges within them.
    layout = ["cluster.devices=4", "parallel.tensor=2", "parallel.zero=1"]
    isotrain.train([*run, *layout, "train.steps=3", "run.dir=run"])
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  steps: 3\n", "  steps: 6\n"))
    Path("run/summary.json").unlink()
    for leftover in ("whole", "run/model", "run/logs"):
        shutil.rmtree(leftover)


if __name__ == "__main__":
    store(HERE / sys.argv[1])
