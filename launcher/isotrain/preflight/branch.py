"""Checks a new branch against its parent, and works out what it takes over."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotrain.config.content import inputs_of
from isotrain.config.convert import flatten, load_saved, meaning_differences
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark, plugin_of
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import PreparedData
from isotrain.model.description import ModelDescription
from isotrain.preflight import resume
from isotrain.runtime.hook_checks import hooks_of
from isotrain.runtime.runs import migration
from isotrain.runtime.runs.folder import CONFIG
from isotrain.runtime.runs.stored_description import stored_model_config
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Checkpoint, checkpoint_at, newest_checkpoint

# These decide which tensors a checkpoint holds, or what those stand for.
_FIXED = ("model.", "task.name", "optimizer.name", "train.precision", "train.exact")
_ROWS = ("training data", "corpus")


@dataclass(frozen=True)
class Parent:
    folder: Path
    config: Config
    checkpoint: Checkpoint

    @classmethod
    def of(cls, config: Config, notes: list[str]) -> "Parent":
        folder, step = read_path(str(config.run.branch_from)), config.run.branch_step
        if not (folder / CONFIG).is_file():
            raise UserError(f"run.branch_from={folder} is not a run folder: it has no config.yaml.")
        found = checkpoint_at(folder, step) if step else newest_checkpoint(folder, notes.append)
        if found is None:
            raise UserError(f"run.branch_from={folder} has no checkpoint to go on from.")
        # Its plugins' files may have been edited since, and only their options are compared.
        saved = load_saved(folder / CONFIG, flatten(config))
        return cls(folder, migration.migrated(folder, saved), found)

    def inherited_by(self, config: Config) -> Config:
        filled = resume.inherit(migration.migrated(self.folder, config), self.config)
        return replace(filled, run=replace(config.run, branch_step=self.checkpoint.step))

    def placed(self, config: Config, data: PreparedData) -> Config:
        """The config with its place in the data. Other data is taken from its beginning."""
        step, stored = self.checkpoint.step, self.checkpoint.manifest["identity"]
        before, now = (RowOrder.for_training(data, each) for each in (self.config, config))
        corpus = data.stream.digest if data.stream else None
        if (stored["training data"], stored.get("corpus")) != (data.fingerprint, corpus):
            place = step, 0
        elif (before.global_batch, before.repeats) != (now.global_batch, now.repeats):
            place = step, before.position(step)
        else:
            place = before.start
        return replace(config, run=replace(config.run, branch_place=place))

    def checkpoints_for(
        self, config: Config, identity: dict[str, str], model: ModelDescription, steps: int
    ) -> list[Checkpoint]:
        """The checkpoints to copy, with the branch's manifests. It resumes from the last."""
        manifest = self.checkpoint.manifest
        as_stored = resume.identity_as_stored(
            self.folder, self.checkpoint, identity, {"model": model}
        )
        contents = {
            name
            for name in as_stored | manifest["identity"]
            if as_stored.get(name) != manifest["identity"].get(name)
        }
        keys = meaning_differences(self.config, config)
        for name, run_input in inputs_of(config).items():
            if name not in contents:  # the same content in another place
                keys = {key: pair for key, pair in keys.items() if key not in run_input.keys}
        changes = {key for key in keys if not key.startswith("run.")} | contents
        self._check(config, keys, contents, model)
        if steps < self.checkpoint.step or (steps == self.checkpoint.step and changes):
            raise UserError(
                f"The branch starts after step {self.checkpoint.step}, and would end at step "
                f"{steps}. Raise train.steps, which counts from the parent's first step."
            )
        chosen = None if "evaluation data" in contents else self._chosen()
        stale = self._stale_state(config, changes)
        fields: dict[str, Any] = {"identity": identity, "ended_early": False}
        fields["chosen_step"] = chosen and chosen.step
        judges_afresh = "evaluation data" in contents or (manifest["chosen_step"] and not chosen)
        fields["plugins"] = {
            name: state
            for name, state in manifest["plugins"].items()
            if _keeps_state(config.plugins.get(name), bool(judges_afresh))
        }
        own = {key: value for key, value in manifest.items() if key not in stale} | fields
        earlier = [chosen] if chosen and chosen.step != self.checkpoint.step else []
        copies = [replace(c, manifest=c.manifest | {"identity": identity}) for c in earlier]
        return [*copies, Checkpoint(self.checkpoint.path, own)]

    def _check(
        self, config: Config, keys: dict[str, Any], contents: set[str], model: ModelDescription
    ) -> None:
        lines = [
            f"  {key}: {old} -> {new}"
            for key, (old, new) in keys.items()
            if key.startswith(_FIXED) or _reshapes_model(config, key)
        ]
        if "model" in contents and not lines:
            lines.append("  model.name: the content of the model has changed")
        classes = list(stored_model_config(self.folder).get("id2label", {}).values())
        if classes and not model.task.generates and classes != [*model.config.id2label.values()]:
            lines.append(f"  the classes were {', '.join(classes)}")
        if lines:
            raise UserError(
                f"A branch keeps the model, the task and the kind of optimizer of {self.folder}:",
                *lines,
                "Undo that, or start a new run from an export of it.",
            )

    def _chosen(self) -> Checkpoint | None:
        """The checkpoint that a plugin had chosen by then, unless it has been pruned."""
        step = self.checkpoint.manifest["chosen_step"]
        if step == self.checkpoint.step:
            return self.checkpoint
        with suppress(UserError):
            return checkpoint_at(self.folder, step) if step else None
        return None

    def _stale_state(self, config: Config, changes: set[str]) -> set[str]:
        """The manifest's keys that the changes void."""
        stale = set()
        if any(not key.startswith(("optimizer.", "schedule.", "train.steps")) for key in changes):
            stale.add("reference")
        if config.run.branch_place != (self.config.run.branch_place or (0, 0)):
            stale.add("rollout")
        if changes.intersection(_ROWS):
            stale |= {"stream", "shards"}
        return stale


def _reshapes_model(config: Config, key: str) -> bool:
    """Of a third party's plugin that is not known until the ranks compare its parameters."""
    section = config.plugins.get(key.split(".")[1]) if key.startswith("plugins.") else None
    if section is None or not plugin_of(section).source.built_in:
        return False
    return "transform_model" in hooks_of(plugin_of(section))


def _keeps_state(section: Any, judges_afresh: bool) -> bool:
    """A tracker's state would send the branch's metrics to the parent's page."""
    if section is None or not section.enabled:
        return False
    if plugin_mark(section) is not Mark.NEITHER:
        return True
    return not (judges_afresh or plugin_of(section).declared("SKIP_VERIFY"))
