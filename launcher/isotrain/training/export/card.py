"""The model card: a README.md with the base, the recipe and the results."""

import re
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import ModelCardData

from isotrain.config.convert import chosen_meaning, escape, map_text, run_name
from isotrain.config.schema import Config
from isotrain.config.yaml_file import dump_yaml
from isotrain.model.config_overrides import ROPE_KEYS
from isotrain.model.skeleton import task_head
from isotrain.runtime.run import Run, to_stderr
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.support.credentials import without_credentials
from isotrain.support.version import __version__
from isotrain.training.stored_model import saved_config

CARD = "README.md"
_FOOTER = "<!-- Isotrain replaces this card until you edit it. {} -->\n"  # with the card's checksum
_FOOTER_START = b"<!-- Isotrain"
_FOLDERS = re.compile(r"^~?/.*/(?=[^/])")  # A path's folders would tell others about this machine.


def write_card(run: Run, staging: Path, target: Path) -> None:
    """Write the card, unless a plugin has written one or the user has edited the last one."""
    if (staging / CARD).exists():
        return
    if (old := target / CARD).is_file():
        body = old.read_bytes().rpartition(_FOOTER_START)[0]
        if old.read_bytes() != _with_footer(body):
            to_stderr(f"{old} is yours, so it is kept. It may describe an earlier model.")
            return
    (staging / CARD).write_bytes(_with_footer(_card(run, staging).encode(errors="replace")))


def _with_footer(body: bytes) -> bytes:
    return body + _FOOTER.format(xxhash.xxh3_64_hexdigest(body)).encode()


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
    origin = f"from {_code_span(_public(base))}" if base else "from scratch"
    if on_hub:
        origin += f" (revision `{options.revision}`)"
    loading: list[str] = []
    if base and has_adapter:
        code = _loading_code(run, "." if is_adapter else "adapter")
        loading = ["## Loading the adapter\n", f"````python\n{code}````\n"]
    recipe = map_text(chosen_meaning(trained), lambda text: escape(_public(text)))
    return "\n".join(
        [
            f"---\n{metadata.to_yaml()}\n---\n",
            f"# {_code_span(run_name(trained))}\n",
            f"{'A PEFT adapter' if is_adapter else 'A model'}, trained {origin} with Isotrain "
            f"{__version__}. The task is `{run.task.name}`.\n",
            *loading,
            "## Results\n\n| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in _results(run).items()),
            "\n## Recipe\n\nAny layout gives this result. Paths are cut down to their last part.\n",
            f"````yaml\n{dump_yaml(recipe)}````\n\n",
        ]
    )


def _loading_code(run: Run, folder: str) -> str:
    """Code that loads the adapter. It sets labels and config overrides, which adapters lack."""
    description, text = run.description, run.description.config.get_text_config()
    settings = _resolved(description.options.config, description.config.to_dict())
    has_head = bool(task_head(run.model))
    if has_head:
        settings |= {key: getattr(description.config, key) for key in ("id2label", "label2id")}
        settings["ignore_mismatched_sizes"] = True  # The adapter brings the head.
        settings["problem_type"] = description.config.problem_type
    if description.options.trust_remote_code:
        settings["trust_remote_code"] = True
    lines = [
        "import peft, transformers\n",
        f"folder = {folder!r}  # from the folder of this card",
        "config = peft.PeftConfig.from_pretrained(folder)",
        f"base = transformers.{description.auto_class.__name__}.from_pretrained(",
        "    config.base_model_name_or_path,",
        "    revision=config.revision,",
        *(f"    {key}={value!r}," for key, value in settings.items()),
        ")",
    ]
    if run.new_token_ids:
        lines.append(f"base.resize_token_embeddings({text.vocab_size})")
    if has_head:
        lines.append(f"base.config.get_text_config().pad_token_id = {text.pad_token_id!r}")
    return "\n".join([*lines, "model = peft.PeftModel.from_pretrained(base, folder)\n"])


def _resolved(overrides: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The overridden keys' final values. `vocab_size` is left out: the base is resized later."""
    keys = ("rope_parameters" if key in ROPE_KEYS else key for key in overrides)
    return {
        key: _resolved(overrides[key], values[key]) if key.endswith("_config") else values[key]
        for key in keys
        if key in values and key not in ("vocab_size", "model_type")
    }


def _code_span(text: str) -> str:
    """The text as a code span, in which neither Markdown nor HTML is interpreted."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _public(text: str) -> str:
    return _FOLDERS.sub("", without_credentials(text))


def _hub_datasets(config: Config) -> list[str]:
    items = config.data.train if isinstance(config.data.train, list) else [config.data.train]
    names = (str(item.get("path") if isinstance(item, dict) else item) for item in items)
    return list(dict.fromkeys(name.removeprefix("hf:") for name in names if name.startswith("hf:")))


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
