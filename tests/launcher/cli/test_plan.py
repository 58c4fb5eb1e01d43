import json

import pytest

from isotrain.cli.main import main
from support.planning import config_only


@pytest.mark.slow
def test_the_text_has_each_part_and_overrides_to_paste(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = ["plan", "recipe=shakespeare", "cluster.hosts=2", "parallel.pipeline=2"]
    assert main([*given, "--top", "1"]) == 0
    text = capsys.readouterr().out
    parts = ["weights", "gradients", "optimizer", "activations", "logits", "buffers"]
    for words in [*parts, "in fp32", "cpu device", "between hosts", "bubble: 50%", "It fits"]:
        assert words in text

    assert main([*given, *text.splitlines()[-1].split(), "--json", "--top=0"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] is True and plan["layout"]["pipeline"] == 1
    assert plan["wire_bytes_per_step"] == plan["wire_bytes_between_hosts"] > 0
    assert plan["parameters"] == 259 * 128 + 4 * (4 * 128**2 + 3 * 128 * 352 + 256) + 128
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_assumed_speeds_change_the_proposal(capsys, tmp_path):
    given = ["plan", *config_only(tmp_path), "cluster.hosts=2", "--json", "--top=1"]
    stages = []
    for speed in ("100", "0.0001"):
        assert main([*given, "--between-gbit", speed]) == 0
        stages.append(json.loads(capsys.readouterr().out)["ranking"][0]["layout"]["pipeline"])
    assert stages == [1, 2]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--device cuda", "cluster.memory_gb=80"),
        ("--device tpu", "invalid choice"),
        ("--top -1", "must be 0 or more"),
        ("--tflops nan", "not a number above 0"),
        ("train.precision=fp16", "--device cuda"),
        ("cluster.devices=3 parallel.tensor=3", "does not divide"),
        ("paralel.zero=2", "parallel.zero"),
    ],
)
def test_mistakes_are_refused(capsys, words, complaint):
    assert main(["plan", *words.split()]) == 2
    printed = capsys.readouterr()
    assert complaint in printed.err and not printed.out
