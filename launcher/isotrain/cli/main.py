"""The `isotrain` command. Each subcommand is a module with `main(arguments) -> int`."""

import io
import os
import signal
import sys
from importlib import import_module

from isotrain.config.suggest import did_you_mean
from isotrain.errors import IsotrainError, UserError
from isotrain.version import __version__

COMMANDS = {
    "train": "Train a model. The same command again resumes.",
    "data": "Prepare the data, and show rows as the model will see them.",
    "plan": "Predict memory and traffic per rank, and propose a layout.",
    "verify": "Compare a few steps of this config with a plain PyTorch loop.",
    "doctor": "Check this machine, and each fast path on it.",
    "eval": "Evaluate a run's model.",
    "generate": "Continue a prompt with a run's model.",
    "export": "Write a run's model to a folder.",
    "compare": "Show how runs differ in settings and results.",
    "recipes": "List the recipes, or print one.",
    "plugins": "List the plugins, with their hooks and options.",
    "new-plugin": "Write a plugin package to start from.",
    "completion": "Print a shell's completion script.",
}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not fail a finished run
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
    status: int = import_module(f"isotrain.cli.{str(command).replace('-', '_')}").main(arguments)
    return status


def _help() -> str:
    table = "\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items())
    return (
        "usage: isotrain COMMAND [recipe=NAME|PATH.yaml] [key=value ...]\n\n"
        "Trains Hugging Face models. Change the layout, keep the result.\n\n"
        f"commands:\n{table}\n\n"
        "`isotrain train` alone trains a tiny model offline. `isotrain COMMAND --help` says more."
    )
