"""How many of axolotl's and LLaMA-Factory's example training configs import and compose.

python benchmarks/import_examples.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT
"""

import argparse
import contextlib
import io
from pathlib import Path

import yaml

from isotrain.cli.main import main as isotrain


def trains(file):
    values = yaml.safe_load(file.read_bytes())
    return values.get("do_train") or "base_model" in values or "train_dataset" in values


def refusal(file):
    """Why the file does not import, or None. The command composes what it prints."""
    notes = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(notes):
        return notes.getvalue() if isotrain(["import", str(file)]) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    total = imported = 0
    for checkout in parser.parse_args().checkouts:
        with contextlib.chdir(checkout):
            files = list(filter(trains, sorted(Path("examples").rglob("*.y*ml"))))
            refusals = list(filter(None, map(refusal, files)))
        print(*refusals, sep="\n")
        print(f"{checkout}: {len(files) - len(refusals)} of {len(files)}\n")
        total, imported = total + len(files), imported + len(files) - len(refusals)
    print(f"In all: {imported} of {total} ({imported / total:.0%})")


if __name__ == "__main__":
    main()
