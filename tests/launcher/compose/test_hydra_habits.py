"""A Hydra user's config folder, and the flags and overrides that they are used to."""

import time
from pathlib import Path

import pytest
import yaml

from isotrain.cli.completion import complete
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from support.plugin_packages import install, is_imported, refusal, write

CONF = {
    "config": """
        defaults:
          - tiny
          - model: small
          - paths: default
          - experiment: null
          - optional local: default
          - _self_
        seed: 7
        train:
          seed: ${seed}
        data:
          train: ${paths.data}/train.txt
    """,
    "model/small": "config: {hidden_size: 32, rope_theta: 500}",
    "model/base": "defaults: [{depth: shallow}]\nconfig: {num_attention_heads: 2}",
    "model/big": "defaults: [base]\nconfig: {hidden_size: 128}",
    "model/depth/shallow": "# @package model.config\nnum_hidden_layers: 1",
    "model/depth/deep": "# @package model.config\nnum_hidden_layers: 9",
    "paths/default": "root: /r\ndata: ${.root}/2024_01\nlogs: ${hydra:runtime.output_dir}",
    "experiment/fast": """
        # @package _global_
        defaults:
          - override /model: big
          - override /optimizer: sgd
        seed: 8
        train: {steps: 5}
    """,
    "corpus/news": "path: news.txt\nweight: 2",
    "corpus/1.10 (é)": "path: odd.txt",
}


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in CONF.items():
        write(tmp_path / "conf" / f"{name}.yaml", text)


def job(*words):
    return compose(["recipe=conf/config.yaml", *words])


def recipe(text):
    return f"recipe={write(Path('conf/r.yaml'), text)}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--config-dir conf --config-name config",
        "--config-dir=conf --config-name=config.yaml",
        "-cd conf -cn config",
        "-cp conf",
        "--config-path conf",
        "-cn config",
        "-cd conf recipe=config",
    ],
)
def test_hydras_flags_find_the_recipe(capsys, flags):
    assert main(["train", "seed=3", *flags.split(), "-c", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["train"]["seed"] == 3


@pytest.mark.parametrize("command", ["train", "plan", "verify", "data"])
def test_each_command_that_takes_a_recipe_takes_the_flags(capsys, command):
    assert main([command, "-cd", "conf", "-cn", "config", "model=smal"]) == 2
    assert capsys.readouterr().err.startswith("model=smal is unknown. Use base, big,")


def test_a_choice_replaces_the_one_in_the_defaults_list():
    small, big = job().model.config, job("model=big").model.config
    assert (small["hidden_size"], small["rope_theta"]) == (32, 500)
    assert (big["hidden_size"], big["num_attention_heads"], "rope_theta" in big) == (128, 2, False)
    assert job("model=big", "model/depth=deep").model.config["num_hidden_layers"] == 9


@pytest.mark.parametrize("word", ["~model", "model=null"])
def test_a_group_can_be_taken_out(word):
    assert job(word).model == compose([]).model


def test_an_experiment_overrides_groups_and_the_command_line_overrides_it():
    config = job("experiment=fast")
    assert (config.model.config["hidden_size"], config.optimizer.name) == (128, "sgd")
    assert (config.train.steps, config.train.seed) == (5, 7)  # `_self_` comes after it
    assert job("+experiment=fast") == config
    config = job("optimizer=adamw", "model=small", "experiment=fast")
    assert (config.model.config["hidden_size"], config.optimizer.name) == (32, "adamw")


@pytest.mark.parametrize("word", ["+experiment=fast", "experiment=fast"])
def test_an_appended_group_comes_last(word):
    config = compose([recipe("defaults: [tiny]\nseed: 1\ntrain.seed: ${seed}"), word])
    assert (config.train.seed, config.model.config["hidden_size"]) == (8, 128)


def test_an_optional_file_counts_once_it_is_there():
    write(Path("conf/local/default.yaml"), "# @package _global_\ntrain: {clip: 3}")
    assert job().train.clip == 3


def test_a_group_goes_to_the_package_that_is_named():
    word = recipe("defaults: [tiny, corpus@first: news]\ndata:\n  train:\n  - ${first}")
    assert compose([word]).data.train == [{"path": "news.txt", "weight": 2}]
    assert compose([word, "corpus@first=1.10 (é)"]).data.train == [{"path": "odd.txt"}]
    assert compose([word, "+model@model=big"]).model.config["hidden_size"] == 128


def test_a_file_in_a_group_is_placed_by_its_folder():
    assert compose([recipe("defaults: [tiny, model/small]")]).model.config["hidden_size"] == 32


def test_a_choice_may_follow_another_or_be_left_open():
    write(Path("conf/train/big.yaml"), "seed: 5")
    word = recipe("defaults:\n- tiny\n- model: ???\n- optional train: ${model}")
    assert [compose([word, f"model={size}"]).train.seed for size in ("big", "small")] == [5, 0]
    assert "model is left open by the recipe. Add model=CHOICE" in refusal(word)


def test_files_of_ones_own_stand_beside_a_groups_registered_members():
    write(Path("conf/optimizer/heavy.yaml"), "name: sgd\nmomentum: 0.8")
    write(Path("conf/optimizer/adamw.yaml"), "lr: 0.5")
    word = recipe("defaults: [tiny, override /optimizer: heavy]")
    assert compose([word]).optimizer.momentum == 0.8
    assert compose([word, "optimizer=adamw"]).optimizer.lr == 0.5
    assert compose([word, "optimizer=sgd"]).optimizer == compose(["optimizer=sgd"]).optimizer


def test_the_search_path_adds_folders_and_packages(tmp_path, monkeypatch):
    write(tmp_path / "team é/train/long.yaml", "steps: 900")
    package = install(monkeypatch, tmp_path, "shared")
    write(package / "configs/train/long.yaml", "steps: 901")
    monkeypatch.setenv("TEAM", "team é")
    word = recipe("defaults: [tiny, train: long]\nhydra:\n  searchpath:\n  - file://${oc.env:TEAM}")
    assert compose([word]).train.steps == 900
    assert compose([word, f"hydra.searchpath=[pkg://{package.name}/configs]"]).train.steps == 901


@pytest.mark.slow
def test_helper_keys_feed_interpolations():
    assert job().data.train == "/r/2024_01/train.txt"
    assert job("paths.root=007").data.train == "007/2024_01/train.txt"
    assert job("train.seed=1", "data.train=a.txt").train.seed == 1  # no helper is needed any more
    words = ["+model.width=48", "model.config.hidden_size=${..width}", "rates={a:0.1,b:0.2}"]
    config = job(*words, "pick=b", "optimizer.lr=${rates.${pick}}")
    assert (config.model.config["hidden_size"], config.optimizer.lr) == (48, 0.2)


def test_interpolation_sees_hydra_and_a_plugins_defaults():
    sample = "${hydra:runtime.choices.model} ${hydra:job.config_name} ${hydra:runtime.output_dir}"
    config = job(f"run.sample={sample} ${{hydra:runtime.cwd}}", "run.dir=out")
    assert config.run.sample == f"small config out {Path.cwd()}"
    without = "hydra.job.config.override_dirname.exclude_keys=[recipe,run.name]"
    config = job("seed=1", "run.name=${hydra:job.override_dirname}", without)
    assert config.run.name == "seed=1"
    lora = compose(["plugins.lora.enabled=true", "plugins.lora.alpha=${plugins.lora.rank}"])
    assert lora.plugins.lora.alpha == compose([]).plugins.lora.rank


@pytest.mark.slow
def test_a_plugins_resolver_gets_numbers_and_is_imported_only_when_named(tmp_path, monkeypatch):
    code = "def times(a, b):\n    return a * b"
    package = install(monkeypatch, tmp_path, "times", code, member=("resolver", "times"))
    assert job().train.seed == 7
    assert not is_imported(package)
    assert job("train.steps=${times:${seed},3}").train.steps == 21


def test_a_member_that_is_not_chosen_is_not_imported(tmp_path, monkeypatch):
    package = install(monkeypatch, tmp_path, "other", "Other = 1", member=("optimizer", "Other"))
    assert job("experiment=fast", "schedule=wsd").optimizer.name == "sgd"
    assert not is_imported(package)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("sed=1", "sed is not a key. Did you mean seed?"),
        ("+paths.rot=x", "Did you mean paths.root?"),
        ("paths.logs=x", "paths.logs is not a key"),
        ("train.stepz=1 run.name=${train}", "Did you mean train.steps?"),
        ("model._target_=os.system", "model._target_ cannot be used"),
        ("paths._target_=os.system", "paths._target_ cannot be used"),
        ("corpus=news", "conf/corpus/news.yaml, line 1: corpus.path is not a key"),
        ("nothing@here=x", "nothing is not a config group"),
        ("model=big,small", "add -m"),
        ("run.dir=${hydra:runtime.output_dir}", "leads back to itself"),
        ("hydra.searchpath=[file://absent]", "there is no folder absent"),
        ("hydra.searchpath=[pkg://absent]", "No module named 'absent'"),
        ("--config-dir=absent", "there is no folder absent"),
        ("--config-name=other", "more than once"),
        ("hydra/launcher=basic", "Add -m"),
        ("hydra.sweep.dir=x", "Add -m"),
        ("run.name=${hydra:runtime.output_dir}", "Set run.dir"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, expected):
    assert expected in refusal("recipe=conf/config.yaml", *words.split())


def test_hydras_own_refusal_names_the_file():
    word = recipe("defaults: [tiny, _self_, _self_]")
    assert "Duplicate _self_ defined in conf/r.yaml" in refusal(word)
    assert "Did you mean config?" in refusal("--config-dir=conf", "--config-name=confg")


def test_mistakes_in_several_files_come_together_with_their_lines():
    write(Path("conf/model/small.yaml"), "config: {}\npretrianed: false")
    word = recipe("defaults: [tiny, model: small, paths: defalt]\nspare: 1")
    lines = refusal(word, "corpus=nwes").splitlines()
    assert sorted(line.partition(" is ")[0] for line in lines) == [
        "conf/model/small.yaml, line 2: model.pretrianed",
        "conf/r.yaml, line 1: paths=defalt",
        "conf/r.yaml, line 2: spare",
        "corpus=nwes",
    ]


@pytest.mark.parametrize("twice", ["${aN}${aN}", "['${aN}', '${aN}']", "${oc.select:aN}${.aN}"])
def test_interpolations_that_double_are_refused_quickly(twice):
    lines = [f"a{n + 1}: {twice.replace('N', str(n))}" for n in reversed(range(40))]
    word = recipe("\n".join(["defaults: [tiny]", "run.sample: ${a40}", *lines, "a0: x"]))
    start = time.monotonic()
    assert "more than 10,000 values" in refusal(word)
    assert time.monotonic() - start < 10


def test_groups_of_ones_own_complete():
    assert complete("isotrain train -cd conf exp") == ["experiment="]
    assert complete("isotrain train -cd conf model=s") == ["model=small"]
