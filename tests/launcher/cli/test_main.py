import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from isotrain import PluginError, RunFailed, RunStopped, UserError
from isotrain.cli.completion import complete
from isotrain.cli.main import COMMANDS, main


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["train", "--cfg", "job", "run.sample=é"]) == 0
    assert b"sample: \\xe9" in sys.stdout.buffer.getvalue()


def test_quick_answers_import_no_torch_and_leave_no_files(tmp_path):
    lines = [["--help"], ["recipes"], ["plugins"], ["train", "lr=1"], ["train", "--cfg", "job"]]
    lines += [[command, "--help"] for command in COMMANDS]
    code = (
        "import sys\nfrom isotrain.cli.main import main\n"
        f"for line in {lines}:\n"
        "    assert main(line) == (2 if 'lr=1' in line else 0), line\n"
        "    assert not {'torch', 'transformers'} & set(sys.modules), line\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "line",
    [
        "train train.seed=4 --cfg job optimizer=sgd",
        "--local_rank=0 train --cfg=job --resolve optimizer=sgd train.seed=4",
        "--cfg job train optimizer=sgd train.seed=4",
    ],
)
def test_flags_may_stand_anywhere(capsys, line):
    assert main(line.split()) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["train"]["seed"], config["optimizer"]["name"]) == (4, "sgd")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trian", "Did you mean train?"),
        ("recipe=tiny", "Did you mean `isotrain train recipe=tiny`?"),
        ("train --output_dir x", "run.dir=VALUE"),
        ("generate run --prompt a --max-new-tokens 9", "Did you mean --max-tokens?"),
        ("plan --devise=cuda", "Did you mean --device?"),
        ("train --cfg hydra", "invalid choice"),
        ("train -m --cfg job", "Drop -m"),
        ("recipes tinny", "Did you mean tiny?"),
        ("plugins host_splt", "Did you mean host_split?"),
    ],
)
def test_a_mistake_exits_2_with_a_message_on_stderr(capsys, line, expected):
    assert main(line.split()) == 2
    output = capsys.readouterr()
    assert expected in output.err
    assert output.out == ""


@pytest.mark.parametrize(
    ("error", "status"), [(UserError, 2), (RunStopped, 75), (RunFailed, 1), (PluginError, 1)]
)
def test_each_error_has_its_exit_status(monkeypatch, capsys, error, status):
    def launch(config):
        raise error("The cause.")

    monkeypatch.setattr("isotrain.flow.launch", launch)
    assert main(["train"]) == status
    assert capsys.readouterr().err == "The cause.\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("isotrain pl", ["plan", "plugins"]),
        ("isotrain train --m", ["--multirun"]),
        ("isotrain train recipe=shak", ["recipe=shakespeare"]),
        ("isotrain train recipe=notes", ["recipe=notes.yaml"]),
        ("isotrain train opt", ["optimizer.", "optimizer="]),
        ("isotrain train optimizer=s", ["optimizer=sgd"]),
        ("isotrain verify train.seed=1 parallel.z", ["parallel.zero="]),
        ("isotrain train train.precision=b", ["train.precision=bf16"]),
        ("isotrain train plugins.host_split.enabled=a", ["plugins.host_split.enabled=auto"]),
        ("isotrain train data.train=notes.t", ["data.train=notes.txt"]),
        ("isotrain eval r", ["runs/"]),
    ],
)
def test_completion(tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("notes.txt").touch()
    Path("notes.yaml").touch()
    assert complete(line) == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_the_part_after_the_equals_sign():
    script = """
        eval "$(isotrain completion bash)"
        COMP_LINE='isotrain train schedule=co' COMP_POINT=26 _isotrain
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, timeout=120
    )
    assert done.stdout.split() == [b"constant", b"cosine"], done.stderr
