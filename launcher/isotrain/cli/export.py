"""Write a run's model to a folder."""

import argparse
from pathlib import Path

from isotrain.errors import UserError


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "isotrain export", description="Write a run's checkpoint as a plain Hugging Face model."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--step", type=int, help="the checkpoint's step; default: the run's result")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16", "fp16"], help="default: as it was trained"
    )
    options = parser.parse_args(arguments)
    folder, target = (Path(path).expanduser().resolve() for path in (options.run, options.out))
    step = options.step
    if folder.parent.name == "checkpoints" and folder.name.startswith("step-"):
        if step is not None:
            raise UserError(f"{options.run} is one checkpoint already. Leave out --step.")
        folder, step = folder.parent.parent, int(folder.name.split("-")[1])
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{options.run} is not a run folder: it has no config.yaml.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{options.out} is not empty, and is left as it is. Name a new folder.")

    from isotrain.export.model_folder import export_step  # slow, so after the checks

    step = export_step(folder, target, step, options.precision)
    print(f"The model of step {step} is in {options.out}")
    return 0
