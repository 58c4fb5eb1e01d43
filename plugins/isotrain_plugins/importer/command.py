"""Print a recipe for an axolotl or LLaMA-Factory file."""

import argparse
import dataclasses
import io
import sys
from pathlib import Path
from typing import Any

from isotrain import UserError, compose_recipe, flattened, read_settings, write_recipe
from isotrain_plugins.importer import axolotl, llama_factory
from isotrain_plugins.importer.keys import Keys, Report, Values
from isotrain_plugins.importer.table import load_table

_TOOLS = (
    (("trainer", "templates", "axolotl"), axolotl.translate),
    (("trainer", "llama_factory"), llama_factory.translate),
    (("llama_factory_v1",), llama_factory.translate_v1),
)
_SECTIONS = ("model", "task", "data", "train", "optimizer", "schedule", "cluster", "parallel")
_EXAMPLE = """example:
  isotrain import qlora.yml --devices 4 > qlora.yaml && isotrain train recipe=qlora.yaml
"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain import",
        description="Print a recipe that means the same job. Notes go to stderr. Run it where "
        "you run the other tool, since the file's paths start there.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="the other tool's YAML")
    parser.add_argument("--devices", type=int, metavar="N", help="how many the job runs on")
    flags = parser.parse_args(arguments)
    if flags.devices is not None and flags.devices < 1:
        raise UserError(f"--devices {flags.devices} must be 1 or more.")

    if isinstance(sys.stdout, io.TextIOWrapper):  # A recipe is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    report = Report()
    tool, ours = translate(flags.file, flags.devices, report)
    heading = f"# Imported from {tool}'s {ascii(flags.file.name)[1:-1]}.\n"
    try:
        ours = _with_deepspeed_as_ours(heading, ours, report)
        compose_recipe(_text(heading, ours))
    except UserError as error:
        raise UserError("This recipe needs a change before it trains.", *error.messages) from None
    finally:
        print(_text(heading, ours), end="", flush=True)
        for reason, names in report.dropped.items():
            print(f"Dropped, since {reason}: {', '.join(names)}.", file=sys.stderr)
        for note in dict.fromkeys(report.notes):
            print(note, file=sys.stderr)
    return 0


def translate(file: Path, devices: int | None, report: Report) -> tuple[str, Values]:
    """The tool's name, and our values. A UserError names every key that is refused."""
    values = read_settings(file)
    for names, translate_keys in _TOOLS:
        if values.keys() >= set((table := load_table(*names)).marks):
            keys, ours = Keys(values, table, report), dict(table.start)
            translate_keys(keys, ours, devices)
            break
    else:
        raise UserError(
            f"{file} is not a training config of axolotl or LLaMA-Factory: it has no base_model, "
            "model_name_or_path or train_dataset."
        )
    keys.finish()
    if not (report.refusals or "data.train" in ours):
        report.refusals.append("It names no training data.")
    if report.refusals:
        raise UserError(f"{file} cannot be imported as it is.", *dict.fromkeys(report.refusals))
    report.notes += table.notes
    if "train.steps" in ours:  # In the other tools, steps always override epochs.
        ours.pop("train.epochs", None)
    # Giving any of a plugin's options turns the plugin on.
    for key in [key for key in ours if key.startswith("plugins.")]:
        ours.setdefault(f"{key.rpartition('.')[0]}.enabled", True)
    for key in ("data.train", "data.eval"):
        if isinstance(items := ours.get(key), list) and len(items) == 1 and type(items[0]) is str:
            ours[key] = items[0]
    return table.tool, ours


def _with_deepspeed_as_ours(heading: str, ours: Values, report: Report) -> Values:
    """Turn DeepSpeed's settings into Isotrain's keys, which an override can still change."""
    native = {key: value for key, value in ours.items() if not key.startswith("deepspeed")}
    if native == ours:
        return ours
    before, after = (compose_recipe(_text(heading, values)) for values in (native, ours))
    for section in ("train", "optimizer", "schedule", "parallel"):
        old, new = (dataclasses.asdict(getattr(config, section)) for config in (before, after))
        native |= {f"{section}.{key}": value for key, value in new.items() if value != old.get(key)}
    if rest := list(flattened(after.deepspeed)):
        report.dropped["they tune DeepSpeed, and `deepspeed:` in the recipe takes them"] = rest
    return native


def _text(heading: str, ours: Values) -> str:
    tree: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, value in ours.items():
        *path, leaf = key.split(".")
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[leaf] = list(value) if isinstance(value, tuple) else value
    return heading + write_recipe({key: value for key, value in tree.items() if value})
