"""What passes between the launcher and the ranks. Unpickling it imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.training import AttentionRoute

if TYPE_CHECKING:
    from isotrain.data.rows import PreparedData


@dataclass(frozen=True)
class ModelFacts:
    """What is known of the model and the machine before any weight is loaded."""

    parameters: int
    encoder_decoder: bool
    device: Literal["cpu", "cuda"]
    device_bytes: int  # memory that one rank may use
    # The next two fields are None if the checks did not run the model.
    attention: str | None = None
    keeps_examples_apart: bool | None = None  # in a packed row
    third_party_changes: tuple[str, ...] = ()  # plugins that change the model, batches or loss
    model_config: dict[str, Any] = field(default_factory=dict)  # as in its config.json
    planning: bool = False  # the device may not be at hand, so nothing can be tried on it
    images: bool = False  # whether any row has an image


@dataclass(frozen=True)
class FrozenFacts:
    """What the checks have settled for one of the task's frozen models."""

    role: str  # the task's option that names the model
    options: ModelConfig
    head: dict[str, float]  # how its logits follow from its output layer
    attention: AttentionRoute


class NotNeeded(str):
    """A reason to stand down that is not printed, since nobody would expect the plugin here."""


@dataclass(frozen=True)
class Agreement:
    """What host 0 settles for all hosts."""

    steps: int
    micro_batch: int
    plugins: tuple[str, ...]  # the active plugins, in calling order
    stood_down: dict[str, str]  # plugin -> reason
    head: dict[str, float] | None  # how logits follow from the output layer; None: unknown
    checkpoint: str | None = None  # the name, in `checkpoints`, of the checkpoint to resume from
    attention: AttentionRoute = "mask"
    choice: int | None = None  # among the plugins' `memory_choices`; None if they offer none
    shift_labels: bool = False  # whether the model's own loss expects labels already shifted


@dataclass(frozen=True)
class Job:
    """A checked run, ready for ranks."""

    config: Config  # with the values settled at the first start
    dir: Path
    data: PreparedData
    facts: ModelFacts
    agreement: Agreement
    identity: dict[str, str]  # "training data", "model", ... -> digest; equal on every host
    done_steps: int  # of the newest checkpoint; 0 for a new run
    notes: tuple[str, ...]
    revision: str | None = None  # the model's commit on the Hub
    frozen_models: tuple[FrozenFacts, ...] = ()
    samples_folder: Path | None = None  # as in `Run`
    inherited: tuple[Any, ...] = ()  # for a new branch, the parent's `Checkpoint`s to copy


@dataclass(frozen=True)
class RankInfo:
    """Where a rank stands in the cluster. Ranks are numbered host by host."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # its device on its host
    host_rank: int = 0
    threads: int = 1


@dataclass(frozen=True)
class HostNeeds:
    memory_bytes: int
    checkpoint_bytes: int  # what the host's ranks write for one checkpoint


class Link(Protocol):
    """A rank's connection to its launcher."""

    @property
    def stop_requested(self) -> bool:
        """Whether a signal or the launcher asked this rank to save and stop."""

    def store(self) -> Any:
        """The torch.distributed store where the ranks meet."""

    def begin_training(self) -> None:
        """From the next `phase` on, a stop request waits for this rank to save its work."""

    def phase(self, text: str) -> None:
        """Say where this rank stands, which also shows that it is alive. It is cheap."""

    def watch(self, counts: Callable[[], dict[str, int]]) -> None:
        """From now on, keep the launcher told how many collectives this rank has started."""

    def note(self, text: str) -> None:
        """Show the user a line."""

    def progress(self, metrics: dict[str, Any]) -> None:
        """Show a finished step's metrics. Only rank 0 calls this."""


Outcome = Literal["finished", "stopped"]
