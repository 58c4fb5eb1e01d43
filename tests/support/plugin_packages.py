"""Installs plugin packages for one test, and collects compose's refusals."""

import sys
import textwrap
import uuid

import pytest

from isotrain import UserError
from isotrain.compose.compose import compose

HEADER = (
    "from dataclasses import dataclass\nfrom isotrain import Mark, UserError, hookimpl, option\n"
)


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        compose([str(argument) for argument in arguments])
    return str(caught.value)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def install(monkeypatch, folder, name, code="", distribution=None, member=None):
    """Lay out what pip would, on this test's sys.path. Returns the package's folder.

    `member=("optimizer", "Lion")` registers that attribute in an open set, in place of a plugin.
    """
    package = f"plugin_{uuid.uuid4().hex}"
    distribution = distribution or f"isotrain_{name}"
    info = folder / "site" / f"{distribution}-1.2.3.dist-info"
    write(info / "METADATA", f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2.3\n")
    kind, attribute = (f".{member[0]}", f":{member[1]}") if member else ("", "")
    write(info / "entry_points.txt", f"[isotrain{kind}]\n{name} = {package}{attribute}\n")
    write(folder / "site" / package / "__init__.py", HEADER + textwrap.dedent(code))
    monkeypatch.syspath_prepend(folder / "site")
    return folder / "site" / package


def is_imported(package_folder):
    return package_folder.name in sys.modules
