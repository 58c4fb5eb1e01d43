"""Runs the manual's commands: each page's `sh` blocks, in order, in an empty folder."""

import json
import re
import shlex
from pathlib import Path

import pytest

from isotrain.cli.main import main
from support.reference import read_metrics

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Blocks that install something are left to .ci/run and to the test of `new-plugin`."""
    runnable = [block for block in blocks(page, "sh") if "pip install" not in block]
    lines = [line for block in runnable for line in block.replace("\\\n", " ").splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.stem)
def test_commands_work(page, tmp_path, monkeypatch, capsys):
    if "hydra/sweeper=optuna" in page.read_text() and page.stem == "recipes":
        pytest.importorskip("optuna")
    monkeypatch.chdir(tmp_path)
    if page.stem == "writing-a-plugin":
        Path("freeze.py").write_text(blocks(page, "python")[0])
    for program, *arguments in commands(page):
        assert program == "isotrain", "put other commands in a `console` block"
        assert main(arguments) == 0, shlex.join(arguments)
        printed = capsys.readouterr().out
        assert printed.strip(), f"{shlex.join(arguments)} printed nothing"
        for folder in re.findall(r"^The model is in (\S+)", printed, re.MULTILINE):
            assert_is_trained(Path(folder))


def assert_is_trained(model):
    steps = read_metrics(model.parent)
    summary = json.loads((model.parent / "summary.json").read_text())
    assert len(steps) == summary["steps"] and all(0 < step["grad_norm"] < 1e4 for step in steps)
    assert list(model.glob("*.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [link.split("#")[0] for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose)]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
