"""A third party's command is listed, completed and run as a built-in one is."""

import pytest

from isotrain.cli.completion import complete
from isotrain.cli.main import main
from support.plugin_packages import install, is_imported

GREET = '''"""Greet someone.

This line is not part of the summary.
"""
import argparse
from isotrain import UserError

def main(arguments):
    parser = argparse.ArgumentParser(prog="isotrain greet")
    parser.add_argument("--name", default="")
    if not (name := parser.parse_args(arguments).name):
        raise UserError("Give a --name.")
    print(f"Hello, {name}.")
'''


@pytest.fixture
def add_command(monkeypatch, tmp_path):
    def add(name, code):
        package = install(monkeypatch, tmp_path, name, member=("command", "main"))
        (package / "__init__.py").write_text(code)
        return package

    return add


def test_it_runs_with_its_arguments_and_its_errors(add_command, capsys):
    add_command("greet", GREET)
    assert main(["greet", "--name", "train"]) == 0
    assert main(["greet"]) == 2
    assert capsys.readouterr() == ("Hello, train.\n", "Give a --name.\n")


def test_it_is_listed_suggested_and_completed_without_being_imported(add_command, capsys):
    package = add_command("greet", GREET)
    assert main(["--help"]) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["greet", "Greet someone."] in lines
    assert ["train", "Train a model. The same command again resumes."] in lines
    assert main(["gret"]) == 2
    assert "Did you mean greet?" in capsys.readouterr().err
    assert complete("isotrain gr") == ["greet"]
    assert not is_imported(package)
    assert complete("isotrain greet --n") == ["--name"]


@pytest.mark.parametrize("code", ["import not_installed", "def main(:", "raise SystemExit(3)"])
def test_a_broken_command_breaks_only_itself(add_command, capsys, code):
    add_command("broken", code)
    assert main(["--help"]) == 0
    assert "\n  broken" in capsys.readouterr().out
    assert main(["recipes"]) == 0
    assert main(["broken"]) == 2
    assert "Repair or uninstall isotrain_broken." in capsys.readouterr().err
