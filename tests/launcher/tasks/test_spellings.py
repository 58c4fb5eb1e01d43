"""`task=NAME` and its older spelling, `data.task=NAME`, are one setting."""

import subprocess
import sys

import pytest

from isotrain.compose.compose import compose
from isotrain.config.convert import default_run_dir, saved_form, saved_text
from support.plugin_packages import refusal, write

SPELLINGS = ["task", "data.task"]


@pytest.mark.parametrize("key", SPELLINGS)
def test_both_give_the_folder_and_the_saved_config_of_the_first_release(key):
    config = compose(["data.train=a.jsonl", f"{key}=span_corruption"])
    assert (config.task.name, config.data.task) == ("span_corruption", "span_corruption")
    assert default_run_dir(config).name == "tiny-326fab0a"
    saved = saved_form(config)
    assert saved["data"]["task"] == "span_corruption" and "task" not in saved


@pytest.mark.parametrize("key", SPELLINGS)
@pytest.mark.parametrize("name", ["span_corruption", "auto"])
def test_either_overrides_either_in_a_recipe(tmp_path, key, name):
    saved = write(tmp_path / "config.yaml", saved_text(compose(["task=seq2seq"])))
    for recipe in ("t5-translation", saved):
        assert compose([f"recipe={recipe}", f"{key}={name}"]).task.name == name


def test_two_values_are_refused(tmp_path):
    message = "task=causal contradicts data.task=seq2seq"
    assert message in refusal("task=causal", "data.task=seq2seq")
    recipe = write(tmp_path / "both.yaml", "defaults: [tiny]\ntask: causal\ndata: {task: seq2seq}")
    assert message in refusal(f"recipe={recipe}")
    assert compose(["task=causal", "data.task=causal"]) == compose(["task=causal"])


@pytest.mark.parametrize("key", SPELLINGS)
def test_an_unknown_task_is_refused_with_the_choices(key):
    assert "task=casual is unknown. Use auto, causal, classify," in refusal(f"{key}=casual")


def test_choosing_a_task_imports_no_slow_library():
    code = (
        "import sys; from isotrain.config.convert import from_dict;"
        "from_dict({'task': 'span_corruption'});"
        "print(sorted({'numpy', 'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
