"""The model card, and `export --push`."""

import re

import huggingface_hub
import pytest
import yaml

import isotrain
from isotrain.cli.main import main
from isotrain.testing import tiny_run
from support.hub import TOKEN, local_hub
from support.reference import read_metrics
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run():
    return tiny_run("plugins.lora.enabled=true").dir


@pytest.fixture
def hub(monkeypatch):
    with local_hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert huggingface_hub.HfApi().endpoint == server.address
        yield server


def test_the_card_has_the_results_and_a_recipe_that_repeats_them(tmp_path, monkeypatch):
    model, rows = save_model(tmp_path / "base"), save_rows(tmp_path / "rows.jsonl", make_rows(8))
    words = f"model.name={model} data.train={rows} data.eval={rows} train.steps=2 optimizer=sgd"
    run = isotrain.train([*words.split(), "parallel.zero=1", f"run.dir={tmp_path / 'run'}"])
    card = huggingface_hub.ModelCard.load(run.dir / "model/README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["isotrain"]}
    assert "trained from `base`" in card.text and str(tmp_path) not in card.text
    assert f"| `eval_loss` | {run.summary['eval_loss']:.4g} |" in card.text

    recipe = re.search("````yaml\n(.*)````", card.text, re.DOTALL)[1]
    assert "parallel" not in yaml.safe_load(recipe)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "again.yaml").write_text(recipe)
    again = isotrain.train(["recipe=again.yaml"])
    assert again.summary["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-6)


def test_an_extension_renews_the_card_and_keeps_what_the_user_wrote(tmp_path):
    folder = f"run.dir={tmp_path / 'run'}"
    card = tiny_run(folder).dir / "model/README.md"
    tiny_run(folder, "train.steps=4")
    assert "| steps | 4 |" in card.read_text()
    card.write_text(edited := card.read_text().replace("## Results", "Mine.\n\n## Results"))
    (users_file := card.with_name("adapter_model.safetensors")).write_text("mine")
    assert len(read_metrics(tiny_run(folder, "train.steps=5").dir)) == 5
    assert (card.read_text(), users_file.read_text()) == (edited, "mine")


@pytest.mark.hub
def test_the_card_names_a_base_on_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M"
    words = ("plugins.lora.enabled=true", "run.export=adapter", "train.steps=1")
    card = huggingface_hub.ModelCard.load(
        tiny_run(f"model.name={name}", *words).dir / "model/README.md"
    )
    assert (card.data.base_model, card.data.library_name) == (name, "peft")


def test_a_push_is_private_and_replaces_earlier_weights(run, hub, tmp_path, capsys):
    assert main(["export", str(run), str(tmp_path / "a"), "--adapter", "--push", "mine"]) == 0
    assert f"It is private at {hub.address}/me/mine" in capsys.readouterr().out
    repo = hub.repos["me/mine"]
    assert repo["private"] and "adapter_config.json" in repo["files"]

    out = tmp_path / "b"
    assert main(["export", str(run), str(out), "--push", "me/mine"]) == 0
    files = (path for path in out.rglob("*") if path.is_file())
    assert repo["files"] == {str(path.relative_to(out)): path.read_bytes() for path in files}


def test_nothing_becomes_public_unasked(run, hub, tmp_path, capsys):
    hub.repos["me/open"] = {"private": False, "files": {}}
    words = ["export", str(run), str(tmp_path / "out"), "--push", "me/open"]
    assert main(words) == 2 and "Add --public" in capsys.readouterr().err
    assert not hub.repos["me/open"]["files"] and not (tmp_path / "out").exists()
    assert main([*words, "--public"]) == 0 and "README.md" in hub.repos["me/open"]["files"]


def test_a_wrong_token_is_refused_before_the_export(run, hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    assert main(["export", str(run), str(tmp_path / "out"), "--push", "me/mine"]) == 2
    assert "hf auth login" in capsys.readouterr().err and not (tmp_path / "out").exists()
