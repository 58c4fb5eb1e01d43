"""Write a run's model to a folder."""

import argparse
import re

from isotrain.cli.flags import parse_flags
from isotrain.compose.stored import run_folder
from isotrain.config.stage_folders import STAGES
from isotrain.config.text import read_path
from isotrain.runtime.runs import trust
from isotrain.support.errors import UserError


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "isotrain export",
        description="Write a run's checkpoint as a plain Hugging Face model.",
        epilog="model.name=FOLDER and plugins.NAME.file=FILE say where its files are now.",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--step", type=int, help="the checkpoint's step; default: the run's result")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16", "fp16"], help="default: as it was trained"
    )
    parser.add_argument("--adapter", action="store_true", help="only the adapter and the tokenizer")
    parser.add_argument("--trust", action="store_true", help=trust.FLAG_HELP)
    parser.add_argument("--push", metavar="REPO", help="also upload it to the Hub, privately")
    parser.add_argument("--public", action="store_true", help="with --push: let anyone see it")
    options, overrides = parse_flags(parser, arguments)
    if options.public and options.push is None:
        raise UserError("--public has no effect without --push REPO. Remove it.")
    folder, target = (read_path(path).absolute() for path in (options.run, options.out))
    if folder.parent.name != "checkpoints":  # That folder may be a link to another disk.
        folder = folder.resolve()
    step, named = options.step, re.match(r"step-(\d+)", folder.name)
    if folder.parent.name == "checkpoints" and named:
        if step is not None:
            raise UserError(f"{options.run} is one checkpoint already. Leave out --step.")
        folder, step = folder.parent.parent, int(named[1])
    if (folder / STAGES).is_file():
        folder = run_folder(str(folder))
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{options.run} is not a run folder: it has no config.yaml.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{options.out} is not empty, and is left as it is. Name a new folder.")
    trust.check(folder / "config.yaml", options.trust)

    # These import torch, which a mistake above should not wait for.
    from isotrain.tools.export import what_to_export
    from isotrain.training.export.model_folder import export_model
    from isotrain.training.export.push import open_repo, push

    config, chosen = what_to_export(folder, overrides, step, options.adapter, options.precision)
    kind = config.run.export
    repo = None if options.push is None else open_repo(options.push, options.public)
    export_model(folder, config, chosen, target.resolve(), must_be_empty=True)
    print(f"The {kind} of step {chosen.step} is in {options.out}", flush=True)
    if repo:
        address = push(target, repo, f"Upload the {kind} of step {chosen.step}")
        print(f"It is {'public' if options.public else 'private'} at {address}")
    return 0
