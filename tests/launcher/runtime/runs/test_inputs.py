"""A run is held to the content of all that it was made from, wherever that is kept."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.config.content import file_digests
from isotrain.config.user_modules import imported_files
from isotrain.testing import tiny_run
from support.adapting import LORA, command, refusal, tiny_meaning, train
from support.corpus import replace_keeping_size_and_time, save_records, save_shards
from support.faults import local_plugin
from support.plugin_packages import install, write
from support.preferences import task_and_data
from support.reference import assert_identical
from support.tiny import make_rows, save_model, save_rows


def test_a_declared_file_and_an_installed_plugins_helpers_are_hashed(tmp_path, monkeypatch):
    code = """
        @dataclass
        class Options:
            words: str = option("", "A list of words.", content=True)
            log: str = option("", "Where to write.")
    """
    package = install(monkeypatch, tmp_path, "banned", code)
    words, log = write(tmp_path / "words.txt", "a"), write(tmp_path / "log.txt", "a")
    keys = ["plugins.banned.enabled=true", f"plugins.banned.log={log}"]

    def digests(file=words):
        return file_digests(compose([*keys, f"plugins.banned.words={file}"]))

    first = digests()
    assert first.keys() == {"plugins.banned.words", "code of plugins.banned"}
    log.write_text("b")
    assert digests(shutil.copy(words, tmp_path / "moved.txt")) == first
    words.write_text("b")
    write(package / "helper.py", "LIMIT = 2")
    assert not set(digests().values()) & set(first.values())


def test_a_files_own_imports_are_followed_and_libraries_are_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kit/inner").mkdir(parents=True)
    (tmp_path / "loose/nested").mkdir(parents=True)
    used = [
        write(tmp_path / "kit/__init__.py", "raise SystemExit('nothing may run')"),
        write(tmp_path / "kit/first.py", "def later():\n    from .inner import second"),
        write(tmp_path / "kit/inner/__init__.py", ""),
        write(tmp_path / "kit/inner/second.py", "from .. import first\nimport loose.nested.last"),
        write(tmp_path / "loose/nested/last.py", "this is not Python"),
    ]
    write(tmp_path / "kit/unused.py", "")
    code = "import json, torch.nn, isotrain, absent\nfrom kit.first import later\nfrom . import x"
    assert imported_files([write(tmp_path / "mine.py", code)]) == tuple(used)


@pytest.mark.slow
def test_an_edited_helper_of_a_plugins_file_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    meaning, run = tiny_meaning(tmp_path), tmp_path / "run"
    helper = write(tmp_path / "divisors.py", "DIVISOR = 10")
    body = "@hookimpl\ndef loss_denominator():\n    import divisors\n    return divisors.DIVISOR"
    plugin = local_plugin(tmp_path, "scale", body, "MEANING")
    train(meaning.but(steps=2), run, *plugin)
    write(helper, "DIVISOR = 200")
    change = "the code imported by plugins.scale.file has changed"
    for steps in (2, 4):
        with pytest.raises(UserError, match=change):
            train(meaning.but(steps=steps), run, *plugin)
    assert change in refusal(capsys, "export", run, tmp_path / "out", "--trust")
    write(helper, "DIVISOR = 10")
    assert train(meaning, run, *plugin).summary["steps"] == 4


@pytest.mark.slow
def test_an_edited_plugin_is_refused_and_the_runs_own_copy_goes_on(tmp_path, capsys):
    meaning, run = tiny_meaning(tmp_path), tmp_path / "run"
    body = "@hookimpl\ndef loss_denominator():\n    return {}"
    plugin = local_plugin(tmp_path, "scale", body.format(10), "MEANING")
    whole = train(meaning, tmp_path / "whole", *plugin).dir
    train(meaning.but(steps=2), run, *plugin)
    local_plugin(tmp_path, "scale", body.format(20), "MEANING")

    copy = f"plugins.scale.file={run / 'plugins/scale.py'}"
    for steps in (2, 4):
        with pytest.raises(UserError, match=r"the content of .*scale\.py has changed") as refused:
            train(meaning.but(steps=steps), run, *plugin)
        assert copy in str(refused.value)
    assert copy in refusal(capsys, "export", run, tmp_path / "out", "--trust")
    assert main(["export", str(run), str(tmp_path / "out"), copy]) == 0
    assert_identical(train(meaning, run, copy).dir, whole)


@pytest.mark.slow
def test_a_changed_starting_adapter_does_not_become_the_reference(tmp_path, capsys):
    adapter = tiny_run(*LORA.split()).dir / "model/adapter"
    base = tiny_run().dir / "model"
    words = [*task_and_data(tmp_path, "dpo"), f"model.name={base}", f"run.dir={tmp_path / 'run'}"]
    words += ["plugins.lora.enabled=true", f"plugins.lora.adapter={adapter}"]
    tiny_run(*words)
    weights = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, path)

    with pytest.raises(UserError, match=r"plugins\.lora\.adapter: the content of .* has changed"):
        tiny_run(*words, "train.steps=5")
    assert "plugins.lora.adapter" in refusal(capsys, "eval", tmp_path / "run")


@pytest.mark.slow
def test_eval_takes_the_same_teacher_from_any_place_and_no_other(tmp_path, capsys):
    meaning, run = tiny_meaning(tmp_path), tmp_path / "run"
    teacher = save_model(tmp_path / "teacher", hidden_size=48)
    held_out = save_rows(tmp_path / "held.jsonl", make_rows(3, 1))
    train(meaning, run, f"task=distill task.teacher={teacher} data.eval={held_out}")
    before = command(capsys, "eval", run)
    moved = shutil.copytree(teacher, tmp_path / "moved")
    weights = load_file(path := teacher / "model.safetensors")
    save_file({name: torch.flip(weight, [0]) for name, weight in weights.items()}, path)

    assert "task.teacher: the content" in refusal(capsys, "eval", run)
    assert command(capsys, "eval", run, f"task.teacher={moved}") == before


@pytest.mark.slow
def test_eval_does_not_split_changed_training_files_anew(tmp_path, capsys):
    records = [{"text": f"row {n}"} for n in range(40)]
    data = save_records(tmp_path / "rows.jsonl", records[:20])
    run = tiny_run(f"data.train={data}", "data.eval=0.2").dir
    save_records(data, records)
    assert "data.train: the content" in refusal(capsys, "eval", run)


@pytest.mark.slow
def test_a_resume_notices_a_replaced_shard_of_the_same_size_and_time(tmp_path):
    corpus = save_shards(tmp_path / "corpus", 12, 20)
    words = [f"data.train={corpus}", "data.stream=true", f"run.dir={tmp_path / 'run'}"]
    tiny_run(*words)
    replace_keeping_size_and_time(corpus / "11.jsonl", b"row", b"cow")
    with pytest.raises(UserError, match=r"11\.jsonl is not as it was"):
        tiny_run(*words, "train.steps=4")
    replace_keeping_size_and_time(corpus / "11.jsonl", b"cow", b"row")
    assert tiny_run(*words, "train.steps=4").summary["steps"] == 4
