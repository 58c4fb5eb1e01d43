import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import isotrain
from isotrain import RunFailed, RunStopped
from isotrain.cli.main import main
from isotrain.cli.sweep import folder_name
from isotrain.runtime.runs.records import read_runs
from support.plugin_packages import HEADER, write

needs_optuna = pytest.mark.skipif(
    importlib.util.find_spec("optuna") is None, reason="needs hydra-optuna-sweeper"
)
CRASH = """
@hookimpl
def after_step(run):
    if run.config.optimizer.lr == 0.002 and run.rank == 1:
        raise RuntimeError("planted")
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launched(monkeypatch):
    """Stands in for training. The loss is least at a rate of 0.01, and two seeds go wrong."""
    configs = []

    def launch(config):
        configs.append(config)
        if error := {13: RunFailed, 75: RunStopped}.get(config.train.seed):
            raise error("Planted.")
        return Path(config.run.dir), {"eval_loss": abs(config.optimizer.lr - 0.01)}

    monkeypatch.setattr("isotrain.flow.launch", launch)
    return configs


def statuses(folder):
    jobs = json.loads(Path(folder, "sweep.json").read_text())["jobs"]
    return [job["status"] for job in jobs.values()]


def losses(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


@pytest.mark.slow
def test_jobs_after_an_invalid_and_a_crashed_one_equal_solo_runs(tmp_path, capsys):
    Path("a.txt").write_text("to be or not to be, that is the question. " * 40)
    job = ["data.train=a.txt", "data.eval=null", "train.steps=3", "schedule.warmup_steps=0"]
    job += ["cluster.devices=2", "run.sample=null"]
    crash = f"plugins.crash.file={write(tmp_path / 'crash.py', HEADER + CRASH)}"
    assert main(["train", "optimizer.lr=1e-3,-1,2e-3,3e-3", "-m", *job, crash, "run.dir=s"]) == 1
    assert statuses("s") == ["finished", "refused", "failed", "finished"]
    errors = capsys.readouterr().err
    assert errors.index("optimizer.lr=-1 is out of range") < errors.index("Job 1 of 4")
    assert "planted" in errors
    solo = isotrain.train([*job, "optimizer.lr=3e-3", "run.dir=solo"])
    assert losses("s/optimizer.lr=3e-3") == losses(solo.dir) != losses("s/optimizer.lr=1e-3")


@pytest.mark.slow
def test_a_grid_keeps_values_as_typed(launched, capsys):
    words = ["run.sample=1.10,'a, b',é (1),it's", "optimizer.betas=[0.1,0.2]", "run.dir=s"]
    assert main(["train", "-m", *words, "train.seed=range(2)"]) == 0
    found = [(config.run.sample, config.train.seed) for config in launched]
    assert found == [(text, seed) for text in ("1.10", "a, b", "é (1)", "it's") for seed in (0, 1)]
    assert {config.optimizer.betas for config in launched} == {(0.1, 0.2)}
    folders = {Path(config.run.dir) for config in launched}
    assert (len(folders), {folder.parent for folder in folders}) == (8, {Path("s")})


def test_recipes_and_groups_can_be_swept_and_the_same_command_finds_its_folders(launched):
    for _ in range(2):
        assert main(["train", "-m", "recipe=tiny,shakespeare", "optimizer=glob(s*)"]) == 0
    found = [(config.run.name, config.optimizer.name) for config in launched[:2]]
    assert found == [("tiny", "sgd"), ("shakespeare", "sgd")]
    assert launched[:2] == launched[2:]
    assert len(list(Path("runs").iterdir())) == 1


def test_the_command_line_beats_a_recipes_search_space(launched, tmp_path):
    text = "defaults: [tiny]\nhydra:\n  sweeper:\n    params:\n      train.seed: 1,2\n"
    write(tmp_path / "r.yaml", text + "      train.steps: 3,4")
    assert main(["train", "-m", "recipe=r.yaml", "train.steps=9"]) == 0
    assert [(config.train.seed, config.train.steps) for config in launched] == [(1, 9), (2, 9)]


def test_a_stopped_job_stops_the_sweep(launched):
    assert main(["train", "-m", "train.seed=1,75,2", "run.dir=s"]) == 75
    assert statuses("s") == ["finished", "stopped", "waiting"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train.seed=1,2 train.stepz=1", "train.stepz is not a key. Did you mean train.steps?"),
        ("optimizer.lr=interval(0,1)", "Add hydra/sweeper=optuna"),
        ("optimizer.lr=range(a)", "Hydra refuses the sweep"),
        ("run.dir=a,b", "run.dir is the parent"),
        ("train.seed=1,2 run.dir=.", "such as mine.txt"),
    ],
)
def test_a_sweep_that_cannot_start_says_so_once_and_writes_nothing(
    launched, capsys, words, expected
):
    Path("mine.txt").touch()
    assert main(["train", "-m", *words.split()]) == 2
    assert capsys.readouterr().err.count(expected) == 1
    assert (launched, list(Path().iterdir())) == ([], [Path("mine.txt")])


def test_folder_names_are_distinct_and_stay_inside():
    values = ["a/b", "a_b", "A_b", "../..", "x" * 300, "x" * 301]
    names = [folder_name({"data.train": value}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(Path(name).name == name and len(name) < 255 for name in names)


@pytest.mark.slow
@needs_optuna
def test_optuna_minimises_the_evaluation_loss_and_outlives_a_failure(launched, capsys):
    words = ["recipe=tiny-optuna", "train.seed=0,13", "run.dir=s", "hydra.sweeper.n_trials=8"]
    assert main(["train", "-m", *words]) == 1
    assert len(launched) == 8
    assert set(statuses("s")) == {"finished", "failed"}
    finished = [config for config in launched if config.train.seed == 0]
    best = min(finished, key=lambda config: abs(config.optimizer.lr - 0.01))
    results = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    assert results["best_params"]["optimizer.lr"] == best.optimizer.lr
    assert f"Best: {best.run.dir}\n" in capsys.readouterr().out


@needs_optuna
def test_optuna_needs_an_evaluation_set(launched, capsys):
    words = ["recipe=tiny-optuna", "data.eval=null", "hydra.sweeper.n_trials=2"]
    assert main(["train", "-m", *words]) == 2
    assert capsys.readouterr().err.count("Set data.eval") == 1
    assert (launched, list(Path().iterdir())) == ([], [])


def test_hydras_sweep_settings_name_the_folders(launched, capsys):
    write(Path("conf/size/a.yaml"), "# @package _global_\ntrain: {steps: 1}")
    write(Path("conf/size/b.yaml"), "# @package _global_\ntrain: {steps: 2}")
    text = """
        defaults: [tiny, size: "???"]
        run:
          sample: ${hydra:runtime.output_dir}
        hydra:
          sweep:
            dir: 1.10
            subdir: ${hydra.job.num}/steps-${train.steps}
    """
    write(Path("conf/config.yaml"), text)
    assert main(["train", "-m", "-cd", "conf", "size=glob(*)"]) == 0
    folders = ["1.10/0/steps-1", "1.10/1/steps-2"]
    assert [(config.run.dir, config.run.sample) for config in launched] == [(f, f) for f in folders]
    assert [run.name for run in read_runs(["1.10"])] == ["0/steps-1", "1/steps-2"]
    assert main(["train", "-m", "-cd", "conf", "size=a", "run.dir=mine"]) == 0
    assert launched[-1].run.dir == "mine/0/steps-1"


def test_two_jobs_never_share_a_folder(launched, capsys):
    assert main(["train", "-m", "train.seed=1,2", "hydra.sweep.subdir=same"]) == 2
    assert "not a folder of this job's own" in capsys.readouterr().err
    assert len(launched) == 1


MEET = """
import pathlib, time

@hookimpl
def after_step(run):
    pathlib.Path(f"began-{run.config.train.seed}").touch()
    deadline = time.monotonic() + 200
    while len(list(pathlib.Path().glob("began-*"))) < 2:
        assert time.monotonic() < deadline, "the other job never began"
        time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local hydra.launcher.timeout_min=9"]
)
def test_hydras_launchers_run_jobs_at_the_same_time(tmp_path, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.split()[0].split('_')[0]}_launcher")
    Path("a.txt").write_text("to be or not to be, that is the question. " * 80)
    job = ["data.train=a.txt", "data.eval=a.txt", "train.steps=1", "run.sample=null", "run.dir=s"]
    job.append(f"plugins.meet.file={write(tmp_path / 'meet.py', HEADER + MEET)}")
    line = ["train", "-m", *f"hydra/launcher={launcher}".split(), "train.seed=1,x,2", *job]
    done = subprocess.run([sys.executable, "-m", "isotrain", *line], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert statuses("s") == ["finished", "refused", "finished"]
    assert done.stdout.count("  eval loss ") >= 2
    assert losses("s/train.seed=1") != losses("s/train.seed=2")
