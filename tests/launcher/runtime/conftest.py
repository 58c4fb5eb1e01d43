import textwrap

import pytest

from isotrain.compose.compose import compose
from isotrain.runtime.plugin_manager import Plugins
from support.plugin_packages import HEADER, install, write


@pytest.fixture
def add(monkeypatch, tmp_path):
    return lambda *arguments, **named: install(monkeypatch, tmp_path, *arguments, **named)


@pytest.fixture
def local(tmp_path):
    def build(**codes):
        files = {
            name: write(tmp_path / f"{name}.py", HEADER + textwrap.dedent(code))
            for name, code in codes.items()
        }
        config = compose([f"plugins.{name}.file={file}" for name, file in files.items()])
        return Plugins(config, list(codes))

    return build
