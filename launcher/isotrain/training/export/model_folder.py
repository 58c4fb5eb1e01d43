"""Writes a checkpoint as a folder that plain `from_pretrained` loads."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from transformers.utils import logging

from isotrain.config.schema import Config
from isotrain.model.spilling import spilling
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.runtime.runs.folder import exclusive
from isotrain.runtime.runs.stored_description import export_preprocessing, stored_generation_config
from isotrain.support.errors import RunFailed, UserError, disk_advice
from isotrain.support.machine import free_memory
from isotrain.training.checkpoint.catalog import Checkpoint
from isotrain.training.checkpoint.reader import CheckpointReader
from isotrain.training.export.card import write_card
from isotrain.training.stored_model import model_plugins, trained_model

_SHARD_SIZE = "5GB"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export_model(
    folder: Path,
    config: Config,
    checkpoint: Checkpoint,
    target: Path,
    reader: CheckpointReader | None = None,
    must_be_empty: bool = False,
) -> Run:
    """Move the model into `target` once it is whole. The returned run holds that model."""
    logging.disable_progress_bar()
    plugins = Plugins(config, model_plugins(config))
    try:
        with _staging(target, must_be_empty) as staging:
            # The float model of a quantised run is larger than anything that its training held.
            room = 0 if plugins.any_has_trait("SHRINKS_WEIGHTS") else free_memory() // 2
            with spilling(staging, room) as place:
                run = trained_model(
                    folder,
                    config,
                    checkpoint=checkpoint,
                    reader=reader,
                    purpose="export",
                    plugins=plugins,
                    place=place,
                )
                _save(run, plugins, staging)
            write_card(run, staging, target)
            _move_in(staging, target)
    except (OSError, SafetensorError) as error:
        raise RunFailed(
            f"Could not write {target}: {error}\nThe checkpoints are intact. "
            f"{disk_advice(error)}, and run the same command again."
        ) from error
    return run


@contextlib.contextmanager
def _staging(target: Path, must_be_empty: bool) -> Iterator[Path]:
    """An empty folder on the target's disk, which only one export at a time can have."""
    beside = target.with_name(f".{target.name}.partial")
    staging = target / beside.name if target.is_symlink() or target.is_mount() else beside
    staging.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(lock := staging.with_suffix(".lock"), f"Another export is writing {target}."):
        if must_be_empty and set(target.glob("*")) - {staging, lock}:
            raise UserError(f"{target} is not empty, and is left as it is. Name a new folder.")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _move_in(source: Path, target: Path) -> None:
    """Move the files in one by one, so that the user's own files in `target` stay."""
    if not target.is_dir():
        source.replace(target)
        return
    # The old weights go first, so that a kill never leaves a mixture of two models that loads.
    for old in [path for path in target.iterdir() if _WEIGHTS.fullmatch(path.name)]:
        old.unlink()
    for new in sorted(source.iterdir(), key=lambda path: bool(_WEIGHTS.fullmatch(path.name))):
        _move_in(new, target / new.name)


def _save(run: Run, plugins: Plugins, folder: Path) -> None:
    exported = plugins.chain("export_model", "model", model=run.model, folder=folder, run=run)
    # A plugin may have wrapped the model in a module of its own.
    run.model = next(module for module in exported.modules() if hasattr(module, "save_pretrained"))
    run.model.generation_config = stored_generation_config(run.dir)
    if run.config.model.untie and not run.model.all_tied_weights_keys:
        # Other programs go by the flag alone, and would drop the output layer.
        for part in (run.model.config, run.model.config.get_text_config()):
            part.tie_word_embeddings = False
    if run.config.run.export == "model":
        run.model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    run.task.export(folder, run)
    export_preprocessing(run.dir, run.tokenizer, folder)
    for path in folder.rglob("*.safetensors"):
        # safetensors writes files that only their owner can read, whatever the umask.
        with contextlib.suppress(OSError):  # some file systems have no modes
            path.chmod(path.parent.stat().st_mode & 0o666)
