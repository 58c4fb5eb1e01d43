"""A recipe with stages: how it composes, trains, resumes and takes an edit."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import isotrain
from isotrain.cli.main import main
from isotrain.compose.stages import compose_stages
from support.adapting import command, refusal
from support.corpus import save_records
from support.preferences import PAIRS

RECIPE = """
model:
  pretrained: false
  tokenizer: bytes
  config: {model_type: llama, num_hidden_layers: 1, hidden_size: 16, num_attention_heads: 2, intermediate_size: 16}
  chat_template: chatml
  add_tokens: ["<|im_start|>", "<|im_end|>"]
train: {steps: 2, global_batch: 2}
optimizer.lr: 0.01
cluster.threads: 1
stages:
  sft:
    data.train: chats.jsonl
  dpo:
    task: dpo
    data: {train: pairs.jsonl}
    train.epochs: 1
    optimizer: {lr: 1e-3}
    plugins.lora.enabled: true
"""  # noqa: E501
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
FOLDER = Path("runs/two-stages")


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two.yaml").write_text(RECIPE)
    save_records(Path("chats.jsonl"), [{"messages": CHAT}] * 4)
    save_records(Path("pairs.jsonl"), PAIRS[:4])


def written(stage):
    return (FOLDER / stage / "model" / "model.safetensors").stat().st_mtime_ns


def test_the_command_line_wins_over_a_stage_which_wins_over_the_recipe():
    words = ["recipe=two.yaml", "train.global_batch=3", "stages.sft.train.global_batch=5"]
    first, second = (stage.config for stage in compose_stages(words))
    assert (first.train.global_batch, first.train.steps, first.optimizer.lr) == (5, 2, 0.01)
    assert (second.train.global_batch, second.train.steps, second.optimizer.lr) == (3, None, 1e-3)
    assert (second.model.name, second.model.pretrained) == (str(FOLDER / "sft/model"), True)
    assert second.plugins.lora.enabled and not first.plugins.lora.enabled


def test_data_shows_a_later_stage_before_its_model_exists(capsys):
    assert "--stage NAME" in refusal(capsys, "data", "recipe=two.yaml", "--json")
    rows = command(capsys, "data", "recipe=two.yaml", "--stage", "dpo")
    assert len(rows) == 4 and all(len(row["segments"]) == 2 for row in rows)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("stages.dpo.task.bta=1", "Stage dpo: task.bta is not a key"),
        ("stages.dpo.run.dir=x", "belongs at the top"),
        pytest.param(
            "stages.dpo.data.train=chats.jsonl", "Stage dpo: chats.jsonl", marks=pytest.mark.slow
        ),
    ],
)
def test_a_later_stages_mistake_is_found_before_the_first_starts(capsys, word, message):
    assert message in refusal(capsys, "train", "recipe=two.yaml", word)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_mistake_in_the_first_stages_model_is_not_blamed_on_a_later_one(capsys):
    said = refusal(capsys, "train", "recipe=two.yaml", "model.config.model_type=lama")
    assert "Stage sft: model.config.model_type=lama" in said and "Stage dpo" not in said


@pytest.mark.slow
def test_an_edit_runs_that_stage_and_the_later_ones_again_and_loses_nothing(capsys):
    run = isotrain.train(["recipe=two.yaml"])
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "model")
    assert run.dir == FOLDER / "dpo" and "<|im_end|>" in tokenizer.chat_template
    assert len(tokenizer("<|im_end|>", add_special_tokens=False).input_ids) == 1
    sft, dpo = written("sft"), written("dpo")
    loss = isotrain.open_run(FOLDER).evaluate(Path("pairs.jsonl"))["eval_loss"]

    isotrain.train(["recipe=two.yaml", "stages.dpo.task.beta=0.5"])
    assert (written("sft"), written("replaced/dpo-1")) == (sft, dpo)
    second = written("dpo")
    isotrain.train(["recipe=two.yaml", "stages.dpo.task.beta=0.5"])
    assert written("dpo") == second
    isotrain.train(["recipe=two.yaml", "stages.dpo.task.beta=0.5", "stages.sft.train.seed=1"])
    assert (written("replaced/sft-1"), written("replaced/dpo-2")) == (sft, second)
    # The adapter that was set aside still finds the base that it was trained over.
    earlier = command(capsys, "eval", FOLDER / "replaced/dpo-1", "data.eval=pairs.jsonl")
    assert earlier[0]["eval_loss"] == pytest.approx(loss)
    assert main(["runs", "--json"]) == 0
    assert [run["state"] for run in json.loads(capsys.readouterr().out)] == ["finished"] * 5


@pytest.mark.slow
def test_moved_stages_find_each_others_models(capsys):
    def loss(run):
        return command(capsys, "eval", run, "data.eval=pairs.jsonl")[0]["eval_loss"]

    isotrain.train(["recipe=two.yaml"])
    first = loss(FOLDER)
    FOLDER.rename("moved")
    assert loss("moved") == first
    (saved,) = compose_stages(["recipe=moved/dpo/config.yaml"])
    assert Path(saved.config.model.name) == Path("moved/sft/model").resolve()
    isotrain.train(["recipe=two.yaml", "run.dir=moved", "stages.sft.train.seed=1"])
    Path("moved").rename("again")
    assert loss("again/replaced/dpo-1") == first != loss("again")
    Path("again/dpo").rename("alone")
    said = refusal(capsys, "generate", "alone", "--prompt", "Hi")
    assert "model.name=moved/sft/model, which cannot be read" in said


@pytest.mark.slow
def test_plan_verify_and_sweeps_know_the_stages(capsys):
    assert main(["plan", "recipe=two.yaml", "--top=0"]) == 0
    assert capsys.readouterr().out.count("It fits") == 2
    assert main(["verify", "recipe=two.yaml", "--steps=2", "--stage=dpo"]) == 0
    assert main(["train", "-m", "recipe=two.yaml", "stages.dpo.task.beta=1,2", "run.dir=all"]) == 0
    runs = isotrain.read_runs(["all"])
    assert [run.settings.get("task.beta") for run in runs] == [1, None, 2, None]
