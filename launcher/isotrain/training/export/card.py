"""The model card: a README.md with the base, the recipe and the results."""

import re
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import ModelCardData

from isotrain.config.convert import chosen_meaning, escape, map_text, run_name
from isotrain.config.schema import Config
from isotrain.config.yaml_file import dump_yaml
from isotrain.runtime.run import Run, to_stderr
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.support.credentials import without_credentials
from isotrain.support.version import __version__
from isotrain.training.export.adapter_code import loading_code
from isotrain.training.stored_model import saved_config

CARD = "README.md"
_SEAL = "<!-- Isotrain replaces this card until you edit it. {} -->\n"
_FOLDERS = re.compile(r"^~?/.*/(?=[^/])")  # They would tell others about this machine.


def write_card(run: Run, staging: Path, target: Path) -> None:
    """A card that the user or a plugin has written or edited stays."""
    if (staging / CARD).exists():
        return
    if (old := target / CARD).is_file():
        body = old.read_bytes().rpartition(_SEAL[:13].encode())[0]
        if old.read_bytes() != _sealed(body):
            to_stderr(f"{old} is yours, so it is kept. It may describe an earlier model.")
            return
    (staging / CARD).write_bytes(_sealed(_card(run, staging).encode(errors="replace")))


def _sealed(body: bytes) -> bytes:
    return body + _SEAL.format(xxhash.xxh3_64_hexdigest(body)).encode()


def _card(run: Run, folder: Path) -> str:
    trained, options = saved_config(run.dir), run.description.options
    is_adapter = run.config.run.export == "adapter"
    has_adapter = is_adapter or (folder / "adapter" / "adapter_config.json").is_file()
    base = options.name if options.pretrained else None
    on_hub = bool(base and options.revision)  # A model from the Hub is pinned to its commit.
    metadata = ModelCardData(
        base_model=base if on_hub else None,
        datasets=_hub_datasets(trained) or None,
        library_name="peft" if is_adapter else "transformers",
        tags=["isotrain"],
    )
    origin = f"from {_as_text(_public(base))}" if base else "from scratch"
    origin += f" (revision `{options.revision}`)" if on_hub else ""
    recipe = map_text(chosen_meaning(trained), lambda text: escape(_public(text)))
    return "\n".join(
        [
            f"---\n{metadata.to_yaml()}\n---\n",
            f"# {_as_text(run_name(trained))}\n",
            f"{'A PEFT adapter' if is_adapter else 'A model'}, trained {origin} with Isotrain "
            f"{__version__}. The task is `{run.task.name}`.\n",
            *(_loading(run, "." if is_adapter else "adapter") if base and has_adapter else ()),
            "## Results\n\n| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in _results(run).items()),
            "\n## Recipe\n\nAny layout gives this result. Paths are cut down to their last part.\n",
            f"````yaml\n{dump_yaml(recipe)}````\n\n",
        ]
    )


def _loading(run: Run, folder: str) -> list[str]:
    return ["## Loading the adapter\n", f"````python\n{loading_code(run, folder)}````\n"]


def _as_text(text: str) -> str:
    """Within a code span, neither Markdown nor HTML is read."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _public(text: str) -> str:
    return _FOLDERS.sub("", without_credentials(text))


def _hub_datasets(config: Config) -> list[str]:
    items = config.data.train if isinstance(config.data.train, list) else [config.data.train]
    names = (str(item.get("path") if isinstance(item, dict) else item) for item in items)
    return list(dict.fromkeys(name[3:] for name in names if name.startswith("hf:")))


def _results(run: Run) -> dict[str, str]:
    """Only an evaluation of this very step describes these weights."""
    lines = [line for line in read_metrics(run.dir) if line["step"] <= run.step]
    last: dict[str, Any] = lines[-1] if lines and lines[-1]["step"] == run.step else {}
    found = {"steps": run.step, "epochs": last.get("epoch")}
    found["trained tokens"] = sum(line.get("tokens", 0) for line in lines) if last else None
    found["loss of the last batch"] = last.get("loss")
    found |= {f"`{key}`": value for key, value in last.items() if key.startswith("eval_")}
    return {
        name: f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        for name, value in found.items()
        if isinstance(value, int | float)
    }
