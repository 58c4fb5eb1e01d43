import pytest

from isotrain.compose.compose import compose
from support.plugin_packages import refusal, write


def composed(path, text, *overrides):
    return compose([f"recipe={write(path, text)}", *overrides])


def test_the_command_line_beats_the_recipe_which_beats_its_parents(tmp_path):
    write(tmp_path / "a/base.yaml", "defaults: [tiny]\ntrain: {seed: 1, clip: 2, steps: 3}")
    write(tmp_path / "a/more.yml", "train: {clip: 4, steps: 5}")
    text = "defaults: [../a/base, ../a/more.yml]\ntrain:\n  steps: 6\n  global_batch: 7"
    config = composed(tmp_path / "b (1), é/job.yaml", text, "train.global_batch=8")
    train = config.train
    assert (train.seed, train.clip, train.steps, train.global_batch) == (1, 4, 6, 8)
    assert (config.model.tokenizer, config.run.name) == ("bytes", "job")


def test_self_says_where_the_files_own_keys_stand(tmp_path):
    config = composed(tmp_path / "r.yaml", "defaults: [_self_, tiny]\ntrain: {steps: 1, seed: 2}")
    assert (config.train.steps, config.train.seed) == (compose([]).train.steps, 2)


def test_a_file_may_extend_the_shipped_recipe_of_its_own_name(tmp_path):
    assert composed(tmp_path / "tiny.yaml", "defaults: [tiny]") == compose([])


@pytest.mark.parametrize(
    "text",
    [
        "defaults:\n  - tiny\n  - override /optimizer: sgd\n  - _self_",
        "# @package _global_\ndefaults:\n  - /recipe: tiny\n  - optimizer: sgd",
        "defaults: [tiny]\noptimizer: sgd",
        "defaults: tiny\noptimizer.name: sgd\ntrain:\n  # steps: 1\n",
    ],
)
def test_ways_to_choose_a_group(tmp_path, text):
    config = composed(tmp_path / "r.yaml", text, "run.name=tiny")
    assert config == compose(["optimizer=sgd"])


def test_another_member_keeps_only_the_options_that_mean_the_same():
    words = ["recipe=shakespeare", "optimizer=sgd"]
    assert compose(words).optimizer.lr == 1e-3


def test_a_cosines_length_does_not_become_the_length_of_wsds_decay(tmp_path):
    text = "defaults: [tiny]\nschedule: {decay_steps: 50, min_lr: 1e-5}"
    schedule = composed(tmp_path / "r.yaml", text, "schedule=wsd").schedule
    assert (schedule.decay_steps, schedule.min_lr) == (None, 1e-5)
    assert composed(tmp_path / "r.yaml", text, "schedule=linear").schedule.decay_steps == 50


def test_yaml_makes_no_guesses(tmp_path):
    text = """
        defaults: [tiny]
        optimizer: {lr: 2e-5}
        run: {name: 007, sample: no, dir: 12:30:00}
        data: {train: [1.10, 2024-01-01], shuffle: no}
        model:
          config:
            a: &shared {x: 1e-6, y: "1", z: off}
            b: {<<: *shared, x: 2}
    """
    config = composed(tmp_path / "r.yaml", text)
    assert config.optimizer.lr == 2e-5
    assert (config.run.name, config.run.sample, config.run.dir) == ("007", "no", "12:30:00")
    assert (config.data.train, config.data.shuffle) == (["1.10", "2024-01-01"], False)
    assert config.model.config["a"] == {"x": 1e-6, "y": "1", "z": "off"}
    assert config.model.config["b"] == {"x": 2, "y": "1", "z": "off"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "r.yaml"
    path.write_bytes("defaults: [tiny]\r\nrun:\r\n  sample: é\r\n".encode(encoding))
    assert compose([f"recipe={path}"]).run.sample == "é"


def test_an_open_value_must_be_given(tmp_path):
    path = write(tmp_path / "r.yaml", "defaults: [tiny]\ndata:\n  train: ???")
    assert "Add data.train=VALUE" in refusal(f"recipe={path}")
    assert compose([f"recipe={path}", "data.train=a.txt"]).data.train == "a.txt"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"train:\n  steps: 1\n  stepz: 2", "line 3: train.stepz is not a key. Did you mean"),
        (b"train:\n  steps: 1\n  steps: 2", "line 3: train.steps is given twice, first on line 2"),
        (b"train: {seed: 1}\ntrain: {steps: 2}", "line 2: train is given twice"),
        (b"train: {seed: 1}\ntrain.seed: 2", "line 2: train.seed is given twice"),
        (b"train:\nsteps: 2", "line 2: steps is not a key. Did you mean train.steps?"),
        (b"train:\n  seed: 1\n steps: 2", "line 3: broken YAML"),
        (b"train:\n\tseed: 1", "Indent with spaces"),
        (b"run:\n  name: 'a\n  dir: b", "starts on line 2"),
        (b"run:\n  name: \x00", "line 2: broken YAML"),
        (b"run:\n  name: \xe9", "line 2: this is not UTF-8"),
        (b"train:\n  seed:1", "line 1: train=seed:1: train is a section"),
        (b"```yaml\ntrain: {}\n```", "Markdown fence on line 1"),
        (b"train:\n  seed: 1\n  steps:\xc2\xa02\nrun: {}", "Line 3 has a no-break space"),
        (b"- train", "line 1: expected `key: value`"),
        (b"a: 1\n---\nb: 2", "a second YAML document"),
        (b"run: !!python/object:os.system {}", "is not supported"),
        (b"run: &a {name: *a}", "contains itself"),
        (b"run:\n  name: {{name}}", "line 2: a key must be a word"),
        (b"recipe: tiny", "defaults: [tiny]"),
        (b"defaults: [tinny]", "line 1: There is no recipe or file tinny. Did you mean tiny?"),
        (b"defaults: [{optimiser: sgd}]", "optimiser is not a config group"),
        (b"defaults: [[tiny]]", "cannot be a default"),
        (b"defaults: [r.yaml]", "in a circle"),
    ],
)
def test_a_broken_recipe_is_refused_with_its_line(tmp_path, content, expected):
    path = tmp_path / "r.yaml"
    path.write_bytes(content)
    message = refusal(f"recipe={path}")
    assert str(path) in message
    assert expected in message


def test_a_circle_names_its_recipes(tmp_path):
    first = write(tmp_path / "a.yaml", "defaults: [b]")
    second = write(tmp_path / "b.yaml", "defaults: [a]")
    assert f"{first} -> {second} -> {first}" in refusal(f"recipe={first}")
