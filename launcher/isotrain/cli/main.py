"""The `isotrain` command. Each subcommand is a registered `main(arguments) -> int`."""

import ast
import gc
import io
import os
import signal
import sys
from importlib.util import find_spec
from typing import Any

from isotrain.config.registry import Registry, entry_points
from isotrain.config.suggest import did_you_mean
from isotrain.support.errors import IsotrainError, UserError
from isotrain.support.tables import format_table
from isotrain.support.version import __version__

COMMANDS = Registry("command")


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not fail a finished run
    # Imports and copies of a model make many objects and little garbage, so collect it less often.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 50)
    try:
        status = _dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
        return status
    except IsotrainError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except SystemExit as exit:  # argparse's --help and refusals
        if not isinstance(exit.code, int):
            raise
        return exit.code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `isotrain data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        gc.set_threshold(*thresholds)


def _dispatch(arguments: list[str]) -> int:
    # The deepspeed launcher adds this flag; the environment says the same.
    arguments = [word for word in arguments if not word.startswith("--local_rank=")]
    if arguments[:1] == ["--version"]:
        print(f"isotrain {__version__}")
        return 0
    command = next((word for word in arguments if word in COMMANDS), None)
    first = arguments[0] if arguments else "help"
    if command is None and first in ("help", "-h", "--help"):
        print(_help())
        return 0
    if first == "help":
        arguments = [str(command), "--help"]
    elif command is None or not (first == command or first.startswith("-")):
        advice = did_you_mean(first, COMMANDS)
        if "=" in first:
            advice = f" Did you mean `isotrain {command or 'train'} {first}`?"
        raise UserError(f"{first} is not a command.{advice} `isotrain --help` lists them.")
    arguments.remove(str(command))
    return COMMANDS[str(command)](arguments) or 0


def summary(command: str) -> str:
    """Return the first line of the docstring of the command's module.

    The module is read and not imported, so a slow or broken command does not hold up `--help`.
    """
    entry, *_ = entry_points(COMMANDS.group)[command].values()
    try:
        spec: Any = find_spec(entry.module)
        docstring = ast.get_docstring(ast.parse(spec.loader.get_source(entry.module)))
    except (Exception, SystemExit):  # finding a module imports the packages above it
        return f"({entry.module} cannot be read. Run the command to see why.)"
    return (docstring or "").partition("\n")[0]


def _help() -> str:
    listed = "\n  ".join(format_table([[name, summary(name)] for name in COMMANDS], left={0, 1}))
    return (
        "usage: isotrain COMMAND [recipe=NAME|PATH.yaml] [key=value ...]\n\n"
        "Trains Hugging Face models. Change the layout, keep the result.\n\n"
        f"commands:\n  {listed}\n\n"
        "`isotrain train` alone trains a tiny model offline. `isotrain COMMAND --help` says more."
    )
