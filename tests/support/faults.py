"""Plugins written as local files, for tests that plant a behaviour in a run."""

import textwrap

_HEADER = """\
import os, signal, torch
from isotrain import Mark, hookimpl
"""


def local_plugin(folder, name, body, mark="NEITHER"):
    """The overrides that enable a plugin with this body. By default a resume may leave it out."""
    path = folder / f"{name}.py"
    path.write_text(f"{_HEADER}MARK = Mark.{mark}\n{textwrap.dedent(body)}")
    return [f"plugins.{name}.file={path}", f"plugins.{name}.enabled=true"]


def stop_after(folder, step):
    """The last rank gets SIGTERM as this step ends."""
    body = f"""
        @hookimpl
        def after_step(run):
            if run.step == {step} and run.rank == run.world_size - 1:
                signal.raise_signal(signal.SIGTERM)
    """
    return local_plugin(folder, f"stop_after_{step}", body)
