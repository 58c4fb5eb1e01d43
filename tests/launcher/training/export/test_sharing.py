"""A run that is shared gives no secret away, and runs no code unasked."""

import shutil
from pathlib import Path

import pytest

import isotrain
from isotrain import UserError
from isotrain.cli.main import main
from isotrain.support.credentials import without_credentials
from isotrain.testing import tiny_run
from isotrain.training.export import model_folder
from support.faults import local_plugin
from support.plugin_packages import refusal

STORED = Path(__file__).parents[3] / "stored_runs" / "format-1"
ADDRESSES = {
    "https://ann:pw@127.0.0.1:1/a.jsonl": "https://ann:[secret]@127.0.0.1:1/a.jsonl",
    "https://ann:p@w@127.0.0.1:1/a.jsonl": "https://ann:[secret]@127.0.0.1:1/a.jsonl",
    "https://127.0.0.1:1/a?v=1&X-Amz-Signature=pw": "https://127.0.0.1:1/a?v=1&X-Amz-Signature=[secret]",
}


@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_with_a_secret_is_refused_before_anything_is_saved(address, tmp_path):
    words = [f"data.train={address}", "data.stream=true", "data.eval=null", "train.steps=1"]
    with pytest.raises(UserError, match=r"data\.train has a password or a signature") as error:
        isotrain.train([*words, f"run.dir={tmp_path / 'run'}"])
    assert "pw" not in str(error.value) and not (tmp_path / "run").exists()
    assert without_credentials(address) == ADDRESSES[address]


@pytest.mark.parametrize("text", ["https://127.0.0.1:1/@ann/a", "ssh://git@host/a", "a:b@c?key=1"])
def test_other_text_is_no_secret(text):
    assert without_credentials(text) == text


def test_a_short_secret_is_not_filled_in_from_the_environment(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "pw1")
    assert "run.name holds the value of $DB_PASSWORD" in refusal("run.name=${oc.env:DB_PASSWORD}")


def test_a_stored_password_reaches_neither_a_card_nor_a_page(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    config = Path(shutil.copytree("run", "other"), "config.yaml")
    text = config.read_text().replace("train: chats.jsonl", "train: https://ann:hunter2@host/a")
    config.write_text(text.replace("name: tiny", "name: '<b>`x`</b>'"))
    assert main(["export", "other", "out"]) == 0
    assert main(["compare", "run", "other", "--html", "page.html"]) == 0
    card, page = Path("out/README.md").read_text(), Path("page.html").read_text()
    assert all("ann:[secret]@" in output and "hunter2" not in output for output in (card, page))
    assert "\n# `` <b>`x`</b> ``\n" in card


@pytest.mark.slow
def test_a_plugin_file_runs_only_for_its_trainer_or_with_trust(tmp_path, monkeypatch, capsys):
    body = """
        @hookimpl
        def transform_model(model):
            pass
    """
    foreign, ran = tmp_path / "theirs.py", tmp_path / "ran"
    body += f"    open({str(ran)!r}, 'w').close()"
    run = tiny_run(*local_plugin(tmp_path, "mine", body, "MEANING")).dir
    assert main(["eval", str(run)]) == 0

    shutil.copy(tmp_path / "mine.py", foreign)
    ran.unlink()
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("mine.py", "theirs.py"))
    commands = [["eval"], ["generate", "--prompt", "a"], ["export", str(tmp_path / "out")]]
    for name, *more in commands:
        assert main([name, str(run), *more]) == 2
        assert f"{foreign}. Read it, and then add --trust" in capsys.readouterr().err
    assert not ran.exists()
    assert [main([name, str(run), *more, "--trust"]) for name, *more in commands] == [0, 0, 0]
    assert ran.exists()


def test_a_models_own_code_needs_trust_too(tmp_path, capsys):
    config = shutil.copytree(STORED / "run", tmp_path / "run") / "config.yaml"
    text = config.read_text().replace("trust_remote_code: false", "trust_remote_code: yes")
    config.write_text(text.replace("  name: null", "  name: someone/model", 1))
    assert main(["generate", str(config.parent), "--prompt", "a"]) == 2
    assert "someone/model" in capsys.readouterr().err


def test_a_recipe_from_scratch_does_not_pass_by_the_weights_that_are_named(tmp_path):
    (tmp_path / "model.safetensors").touch()
    said = refusal(f"recipe={STORED / 'run' / 'config.yaml'}", f"model.name={tmp_path}")
    assert "says to start from random ones. Add model.pretrained=true" in said


@pytest.mark.slow
def test_a_second_export_to_one_folder_is_refused_and_harms_nothing(tmp_path, capsys):
    run, out = tiny_run().dir, tmp_path / "out"
    with model_folder._staging(out, must_be_empty=True) as staging:
        (staging / "half").touch()
        assert main(["export", str(run), str(out)]) == 2
        assert "Another export is writing" in capsys.readouterr().err
        assert (staging / "half").exists()
