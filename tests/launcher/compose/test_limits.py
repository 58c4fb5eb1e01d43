"""Settings that would take for ever are refused, and refusals give advice that is true."""

import contextlib
import errno
import itertools
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.support.errors import disk_advice
from support.plugin_packages import refusal, write

DEEP = "[" * 5000 + "]" * 5000
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n},*a{n}]\n" for n in range(30))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (ALIASES, "more than 100,000 values"),
        (CHAIN, "more than 40 levels"),
        (f"model: {{config: {{a: {DEEP}}}}}", "more than 40 levels"),
        ("? " + "a." * 3000 + "a\n: 1", "more than 40 levels"),
    ],
    ids=["aliases", "chain", "brackets", "dots"],
)
def test_a_recipe_past_a_limit_is_refused(tmp_path, text, limit):
    assert limit in refusal(f"recipe={write(tmp_path / 'r.yaml', text)}")


def test_deep_brackets_are_refused_wherever_they_stand(tmp_path):
    file = write(tmp_path / "ds.json", f'{{"a": {DEEP}}}')
    for word in (f"model.config.a={DEEP}", f"data.train={DEEP}", f"deepspeed_file={file}"):
        assert "more than 40 levels" in refusal(word)


def test_defaults_that_double_are_refused_once(tmp_path):
    write(tmp_path / "r0.yaml", "train: {steps: 1}")
    for n in range(30):
        last = write(tmp_path / f"r{n + 1}.yaml", f"defaults: [r{n}, r{n}]")
    assert refusal(f"recipe={last}").count("more than 100 files") == 1


def test_a_file_that_offloads_only_parameters_does_so():
    zero = "deepspeed.zero_optimization={stage:3,offload_param:{device:cpu}}"
    config, both = compose([zero]), compose([zero, "parallel.offload=all"])
    assert (config.parallel.offload, both.parallel.offload) == ("parameters", "all")


@pytest.mark.parametrize("key", ["train_on_everything", "train_on_split", "train_on_eos"])
def test_no_key_is_suggested_for_its_section_alone(key):
    assert "Did you mean" not in refusal(f"{key}=true")


def test_room_is_asked_for_only_on_a_full_disk():
    codes = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EIO)
    advice = [disk_advice(OSError(code, os.strerror(code))) for code in codes]
    assert advice == ["Make room on the disk", *["Make the folder writable"] * 2, "Check the disk"]


@pytest.mark.slow
def test_following_a_refusals_advice_never_leads_back_to_it():
    keys = ("zero", "tensor", "pipeline", "offload")
    for values in itertools.product("03", "12", "12", ("none", "optimizer", "parameters", "all")):
        layout, seen = dict(zip(keys, values, strict=True)), []
        while True:
            assert layout not in seen
            seen.append(layout)
            try:
                compose(["cluster.devices=4", *(f"parallel.{k}={v}" for k, v in layout.items())])
                break
            except UserError as error:
                advice = error.messages[0].rpartition(". ")[2].partition(", or ")[0]
            changes = re.findall(r"parallel\.(\w+)=(\w+)", advice) or [("pipeline", "1")]
            layout = layout | dict(changes)


def test_an_empty_hydra_heading_sets_nothing_and_a_value_there_is_refused(tmp_path):
    file = write(tmp_path / "tiny.yaml", "defaults: [tiny]\nhydra:")
    assert compose([f"recipe={file}"]) == compose([])
    assert "hydra takes settings of its own" in refusal("hydra=[1]")


KEYS = ["train", "steps", "model", "config", "data", "plugins", "lora", "defaults", "hydra", "tiny"]
PIECES = [
    *KEYS,
    *"{}[],:.-'\"=?!|>#~+\n 1",
    ": ",
    "\n  ",
    "&a ",
    "*a",
    "<<",
    "${",
    "null",
    "!!int ",
]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.sampled_from(KEYS))
def test_any_text_is_a_config_or_is_refused(tmp_path_factory, text, key):
    file = write(tmp_path_factory.mktemp("text") / "r.yaml", f"{key}: {text}")
    for word in (f"recipe={file}", text, f"{key}={text}", f"model.config.a={text}"):
        with contextlib.suppress(UserError):
            assert compose([word]).train.global_batch > 0
