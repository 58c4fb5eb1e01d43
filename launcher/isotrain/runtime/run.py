"""What hooks see of a run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.config.sections.training import AttentionRoute
from isotrain.data.batches.collate import Collator, MicroBatch
from isotrain.data.batches.context_slices import context_slice
from isotrain.data.rows import PreparedData, Row
from isotrain.model.attention.dispatch import Forward, with_boundaries
from isotrain.model.description import ModelDescription
from isotrain.model.dropout.keyed import KeyedDropout
from isotrain.model.moe_aux_loss import SWITCH
from isotrain.model.prompts import encode_prompt
from isotrain.model.rotary import switch_length
from isotrain.model.skeleton import DTYPES
from isotrain.model.weights import InitialWeights
from isotrain.runtime.grid import Grid
from isotrain.runtime.plugin_manager import Plugins

Purpose = Literal["train", "plan", "export", "use"]


class StopSignalled(Exception):
    """The run was asked to stop in the middle of some long work, such as an evaluation."""


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def collator_for(model_config: Any, task: Task, pad_id: int = 0, multiple: int = 1) -> Collator:
    mask_padding = bool(getattr(model_config, SWITCH, False))
    restart_padding = task.aligned and switch_length(model_config) is not None
    return Collator(pad_id, task, mask_padding, multiple, restart_padding)


@dataclass(eq=False)
class Run:
    """One process's view of a run. docs/writing-a-plugin.md lists the public attributes."""

    config: Config
    dir: Path
    describe: Callable[[], ModelDescription]
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    purpose: Purpose = "train"
    step: int = 0  # steps finished
    steps: int = 0  # steps planned
    grid: Grid = field(default_factory=Grid)
    data: PreparedData | None = None
    note: Callable[[str], None] = to_stderr
    phase: Callable[[str], None] = lambda text: None  # reports progress, as a heartbeat
    stop_signalled: Callable[[], bool] = lambda: False  # whether to save and stop for now
    defer_stops: Callable[[], None] = lambda: None  # From this call on, a stop waits for a save.
    attention: AttentionRoute = "mask"
    micro_batch: int = 1  # the most rows in a micro-batch, unless `micro_tokens` is set
    micro_tokens: int | None = None  # the most tokens in a micro-batch, if tokens limit it
    model: Any = None
    engine: Any = None
    trained: Any = None  # a TrainedWeights from `before_training` on, or a StoredWeights
    plugins: Plugins = field(default_factory=lambda: Plugins(Config()))
    objective: Any = None
    frozen_models: dict[str, Any] = field(default_factory=dict)  # by the task's option
    dropout: KeyedDropout | None = None  # if the model has dropout, and it is keyed
    own_buffers: frozenset[str] = frozenset()  # stored buffers of the untransformed model
    samples_folder: Path | None = None  # where a rollout's samples go, for `verify` to replay
    stop_wanted: bool = False
    chosen_step: int | None = None
    _states: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def hook(self) -> Any:
        """pluggy's relay, through which a plugin also calls the hooks that it declares."""
        return self.plugins.hook

    @property
    def rank(self) -> int:
        return self.grid.rank

    @property
    def world_size(self) -> int:
        return self.grid.world_size

    @property
    def device_type(self) -> str:
        """What the run trains on. A plan for GPUs holds its tensors elsewhere."""
        return self.device.type

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(self.config.train.precision, torch.float32)

    @property
    def keeps_shapes(self) -> bool:
        """Whether each row must be computed in the same shapes, and so rounded alike, anywhere."""
        return self.config.train.exact

    @cached_property
    def description(self) -> ModelDescription:
        return self.describe()

    @property
    def tokenizer(self) -> Any:
        return self.description.tokenizer

    @property
    def task(self) -> Task:
        return self.description.task

    @cached_property
    def weights(self) -> InitialWeights:
        return InitialWeights(self.description, self.config.train.seed)

    @cached_property
    def new_token_ids(self) -> tuple[int, ...]:
        """The tokens that the run adds, whose embeddings the pretrained model never learnt."""
        return self.weights.new_token_ids()

    @cached_property
    def unstored_parameters(self) -> list[str]:
        """The parameters that a pretrained model's files lack, named as before any transform."""
        return self.weights.unstored()

    @cached_property
    def collator(self) -> Collator:
        parallel = self.config.parallel
        by_position = parallel.sequence and self.purpose in ("train", "plan")
        collator = collator_for(
            self.description.config,
            self.task,
            pad_id=self.data.pad_id if self.data else 0,
            multiple=parallel.tensor if by_position else 1,
        )
        # If the vision tower takes part in collectives, a micro-batch without an image gets a
        # blank one. That changes a row's shape and rounding, so `train.exact` always adds it.
        collective = self.world_size > 1 and (parallel.zero == 3 or self.config.model.train_towers)
        trains_on_images = bool(self.purpose == "train" and self.data and self.data.image_tokens)
        always = trains_on_images and (collective or self.keeps_shapes)
        vision = self.description.vision
        collator = replace(collator, separator=self.pair_separator)
        return replace(collator, vision=vision, pixel_type=self.dtype, always_an_image=always)

    @property
    def pair_separator(self) -> int | None:
        """The token after which a pair's second text starts, for a model with token types."""
        has_types = getattr(self.description.config, "type_vocab_size", 0) > 1
        if has_types and "token_type_ids" in getattr(self.tokenizer, "model_input_names", ()):
            separator: int | None = self.tokenizer.sep_token_id
            return separator
        return None

    def collate(self, rows: Sequence[Row]) -> MicroBatch:
        """Pad rows into a micro-batch on this run's device."""
        return self.collator(rows).to(self.device)

    def context_slice(self, batch: MicroBatch) -> MicroBatch:
        """Under `parallel.context`, this rank's positions of a micro-batch that is on the CPU."""
        grid = self.grid
        return context_slice(batch, grid.context_rank, grid.context_ranks, self.collator.multiple)

    def with_boundaries(self, forward: Forward, batch: MicroBatch) -> Forward:
        """`forward`, such as the model, for a call that keeps this micro-batch's examples apart."""
        self.key_dropout(batch)
        return with_boundaries(forward, batch, self.attention, self.grid.swap_in_context)

    def key_dropout(self, batch: MicroBatch) -> None:
        """Make the next forward pass use the dropout masks of this micro-batch's examples."""
        if self.dropout and self.model.training:
            self.dropout.begin(self.config.train.seed, self.step, batch)

    def encode_prompt(self, text: str) -> list[int]:
        """The token ids that `isotrain generate` would give the model for this prompt."""
        return list(encode_prompt(text, None, False, self.description, self.config).ids)

    def initial_value(self, parameter: torch.Tensor) -> torch.Tensor:
        """The whole value that a parameter is about to get, read now, in fp32 on the CPU.

        That is the pretrained or seeded value, or the trained value if a run is exported or used.
        """
        return self.weights.value_of(parameter)

    def untrained_value(self, parameter: torch.Tensor) -> torch.Tensor:
        """As `initial_value`, but from before the training, whatever the model is built for."""
        return self._untrained.value_of(parameter)

    @cached_property
    def _untrained(self) -> InitialWeights:
        weights = InitialWeights(self.description, self.config.train.seed)
        weights.check_source = self.weights.check_source
        return weights

    def state(self, plugin: str) -> dict[str, Any]:
        """A plugin's own scratch space, for this process and this run."""
        return self._states.setdefault(plugin, {})

    def note_once(self, text: str) -> None:
        """Show a line once, although every rank calls this."""
        if self.rank == 0:
            self.note(text)

    def raise_if_signalled(self) -> None:
        """Raise `StopSignalled` on all ranks if any has been asked to stop. All must call this."""
        if self.grid.any(self.stop_signalled())[0]:
            raise StopSignalled

    def request_stop(self) -> None:
        """End the run after this step, as if it were the last. Any one rank may ask."""
        self.stop_wanted = True

    def choose_checkpoint(self) -> None:
        """Save this step and keep it, and make `model/` from it unless a later one is chosen.

        Any one rank may ask, in `after_evaluation`, `after_step` or `step_finished`.
        """
        self.chosen_step = self.step
