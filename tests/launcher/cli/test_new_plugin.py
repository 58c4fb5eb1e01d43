import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from isotrain.cli.main import main
from isotrain.compose.compose import compose
from support.plugin_packages import write


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_installed(folder):
    """Add the metadata that an editable install would, and return the folder to import from."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / "src" / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    write(info / "METADATA", f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((name, module),) = project["entry-points"]["isotrain"].items()
    write(info / "entry_points.txt", f"[isotrain]\n{name} = {module}\n")
    return folder / "src"


@pytest.mark.slow
def test_the_new_package_passes_its_own_tests(tmp_path):
    assert main(["new-plugin", "freeze"]) == 0
    environment = os.environ | {"PYTHONPATH": str(as_installed(tmp_path / "freeze"))}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "freeze"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert "3 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["my-plugin", "my_plugin2", "class", "items"])
def test_its_recipe_and_its_check_work_under_any_name(tmp_path, monkeypatch, name):
    assert main(["new-plugin", name]) == 0
    monkeypatch.syspath_prepend(as_installed(tmp_path / name))
    assert compose([f"recipe={name}-demo"]).plugins[name].enabled is True
    assert main(["train", f"recipe={name}-demo", f"plugins.{name}.pattern=", "-c", "job"]) == 2


@pytest.mark.parametrize("name", ["../up", "Two words", "9lives", "host_split", "plugins", "mine"])
def test_a_bad_or_taken_name_is_refused_and_nothing_is_written(name):
    mine = write(Path("mine/notes.txt"), "kept")
    assert main(["new-plugin", name]) == 2
    assert sorted(Path().rglob("*")) == [mine.parent, mine]
