"""How `task=NAME` is given and saved."""

import subprocess
import sys

import pytest

from isotrain.compose.compose import compose
from isotrain.config.convert import saved_text
from support.plugin_packages import refusal, write


@pytest.mark.parametrize("name", ["span_corruption", "auto"])
def test_it_overrides_that_of_a_recipe_or_a_saved_config(tmp_path, name):
    saved = write(tmp_path / "config.yaml", saved_text(compose(["task=seq2seq"])))
    assert compose([f"recipe={saved}"]).task.name == "seq2seq"
    for recipe in ("t5-translation", saved):
        assert compose([f"recipe={recipe}", f"task={name}"]).task.name == name


def test_an_unknown_task_is_refused_with_the_choices():
    assert "task=casual is unknown. Use auto, causal, classify," in refusal("task=casual")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("data.task=causal", "data.task is no longer a key. Use task=NAME."),
        ("model.rules=1", "model.rules is no longer a key. Remove it."),
        ("run.formerly.train.micro_batch=1", "run.formerly is no longer a key. Remove it."),
    ],
)
def test_a_former_key_is_refused_with_the_way_on(word, said):
    assert said in refusal(word)


def test_choosing_a_task_imports_no_slow_library():
    code = (
        "import sys; from isotrain.config.convert import from_dict;"
        "from_dict({'task': 'span_corruption'});"
        "print(sorted({'numpy', 'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
