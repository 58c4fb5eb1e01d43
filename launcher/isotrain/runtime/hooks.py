"""Every hook, with its contract. An implementation names only the arguments that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from isotrain.config.schema import Config
    from isotrain.data.batches.collate import MicroBatch
    from isotrain.data.shapes import Shape
    from isotrain.runtime.cost import RankCost
    from isotrain.runtime.job import ModelFacts
    from isotrain.runtime.run import Run
    from isotrain.support.check import Check

hookspec = pluggy.HookspecMarker("isotrain")
hookimpl = pluggy.HookimplMarker("isotrain")

# In these hooks each plugin gets what the previous plugin returned. A wrapper gets the last value.
CHAINED = ("transform_model", "transform_batch", "export_model")


class MatrixProduct(Protocol):
    def __call__(self, left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
        """Write `left @ right + addend` to `out`, which may be the addend, and return it."""


class StageTransfer(Protocol):
    """Packs hidden states on their way forward, and their gradients on the way back.

    Both methods run outside autograd, and all ranks of a tensor group call them in one order.
    """

    def pack(self, tensor: Tensor) -> Tensor:
        """What to send. Its shape and floating-point type may depend only on the tensor's."""

    def unpack(self, packed: Tensor, shape: torch.Size) -> Tensor:
        """The tensor of this shape, from what the neighbour's `pack` returned."""


@hookspec
def complete_config(config: Config) -> dict[str, Any] | None:
    """Before the checks: return values, by dotted key, that follow from a file in the config."""


@hookspec
def check_config(config: Config) -> list[str] | None:
    """Before launch: return messages that refuse the run."""


@hookspec
def stand_down(config: Config, facts: ModelFacts, probe: nn.Module | None) -> str | None:
    """Before launch: return why this plugin does not apply.

    With `enabled=auto` the run goes on without it; with `enabled=true` the run is refused.
    The reason is printed, unless it is a `NotNeeded`, which is for runs where nobody would expect
    the plugin. `probe` is a small copy of the model to pass to `check_model_change`; do not change
    it. It is None in a plan, and if no such copy can be built.
    """


@hookspec
def check_device(device: torch.device) -> list[Check] | None:
    """For `isotrain doctor`: try each of this plugin's kernels, offline and in a few seconds."""


@hookspec
def check_model(model: nn.Module, config: Config) -> list[str] | None:
    """Before launch, on the untransformed model without weights: return messages that refuse it."""


@hookspec
def memory_choices(model: nn.Module, config: Config) -> list[dict[str, Any]] | None:
    """Before launch: return values for this plugin's layout options, each leaner than the last.

    The run takes the first choice with which a micro-batch fits, and later hooks find its values
    in `run.config`. The model is untransformed, and has no weights.
    """


@hookspec
def estimate(cost: RankCost, run: Run) -> None:
    """When planning: amend one rank's predicted memory and traffic in place.

    Add only what a trace of the transformed model cannot show. The hook is called for many
    layouts, which `run.config` and `run.grid` describe, so it must be plain arithmetic.
    """


@hookspec
def data_shapes(config: Config) -> list[Shape] | None:
    """Before launch: return `Shape`s, which are tried before the built-in ones."""


@hookspec(firstresult=True)
def transform_model(model: nn.Module, run: Run) -> nn.Module | None:
    """Every rank, before sharding: change the model or return a replacement.

    The model has all its modules under their usual names, but its parameters are on the meta
    device; `run.initial_value(parameter)` reads a parameter's value. A new parameter that holds
    values keeps them, and `requires_grad` flags and module hooks are kept too. The hook is called
    again whenever the model is rebuilt, and `run.purpose` says why: to "export" it, to "use" it,
    or to "plan". A plan has no weights, data or process groups, and runs on fake tensors.
    """


@hookspec
def weights_loaded(model: nn.Module, run: Run) -> None:
    """Every rank, once its share of the initial weights is in, before the engine is built."""


@hookspec
def configure_deepspeed(settings: dict[str, Any], run: Run) -> None:
    """Every rank: edit DeepSpeed's settings in place."""


@hookspec(firstresult=True)
def build_optimizer(groups: list[dict[str, Any]], run: Run) -> torch.optim.Optimizer | None:
    """Every rank: return an optimizer over these groups. It must work element by element."""


@hookspec(firstresult=True)
def matrix_product(run: Run) -> MatrixProduct | None:
    """Every rank: return a `MatrixProduct` for the chunked loss to use on fp32 matrices.

    It is called as `(left, right, addend, out)`, writes `left @ right + addend` to `out`, and
    returns that. The addend is None or `out` itself. In a plan the tensors are fake.
    """


@hookspec(firstresult=True)
def stage_transfer(run: Run) -> StageTransfer | None:
    """Every rank of a pipeline: return a `StageTransfer`, which packs what crosses stages."""


@hookspec
def before_training(run: Run) -> None:
    """Every rank, once the engine is built and any checkpoint is restored."""


@hookspec(firstresult=True)
def split_batch(lengths: Sequence[int], run: Run) -> Sequence[int] | None:
    """Every rank, ahead of the step: return the global batch's positions that this rank loads.

    The shares of the data-parallel ranks must cover each position once, and none may exceed
    ceil(rows / ranks). It must be a pure function: it is called from a loading thread.
    """


@hookspec(firstresult=True)
def transform_batch(batch: MicroBatch, run: Run) -> MicroBatch | None:
    """Every rank, ahead of the step: return a replacement for a collated micro-batch.

    The replacement must keep `batch.targets` labelled tokens. The hook must not use the global
    random state, since it is called from a loading thread.
    """


@hookspec
def wrap_step(run: Run) -> AbstractContextManager[Any] | None:
    """Every rank: return a context around a step's forward and backward passes."""


@hookspec(firstresult=True)
def initial_model(run: Run) -> AbstractContextManager[Any] | None:
    """Every rank: return a context in which the model computes as it did before training.

    A plugin that has it declares RESTORES_INITIAL_MODEL, and the run then holds no reference model.
    """


@hookspec
def wrap_sampling(run: Run) -> AbstractContextManager[Any] | None:
    """Every rank: return a context around the built-in sampler, in which no weight trains."""


@hookspec(firstresult=True)
def compute_loss(logits: torch.Tensor, batch: MicroBatch, run: Run) -> torch.Tensor | None:
    """Return this micro-batch's summed loss, in place of the cross-entropy.

    A filler micro-batch has `batch.rows == 0`, and its loss is given weight zero.
    """


@hookspec(firstresult=True)
def loss_denominator(rows: int, tokens: int, run: Run) -> float | None:
    """Return what a global batch's summed loss is divided by. Default: the task decides."""


@hookspec
def grad_norm_limit(run: Run) -> float | None:
    """Every rank, before a step: return the gradient norm above which its update is skipped.

    All ranks must return the same. A skipped step's metrics have `skipped` and `skipped_rows`.
    """


@hookspec
def after_update(rate: float, run: Run) -> None:
    """Every rank, after the optimizer has moved the weights at this learning rate.

    It is the place to change weights, or state that is kept for them, through `run.trained`.
    """


@hookspec
def after_evaluation(metrics: dict[str, Any], run: Run) -> None:
    """Every rank, after each evaluation: may add keys to the step's metrics.

    It runs before `after_step`, except for the last evaluation of a run that a plugin ends early.
    """


@hookspec
def after_step(metrics: dict[str, Any], run: Run) -> None:
    """Every rank, after a step and its evaluation: may add keys. Rank 0's are written."""


@hookspec
def step_finished(metrics: dict[str, Any], run: Run) -> None:
    """Every rank, once a step's metrics are complete: the place to log them or judge by them."""


@hookspec
def save_state(run: Run) -> dict[str, Any] | None:
    """Every rank: return JSON values and tensors for the checkpoint. Rank 0's are written."""


@hookspec
def load_state(state: dict[str, Any], run: Run) -> None:
    """Every rank, on resume: take back what `save_state` returned, before `transform_model`."""


@hookspec
def report(run: Run) -> dict[str, Any] | None:
    """Every rank, at the end: return a dict for the summary. Rank 0's is written."""


@hookspec
def close(run: Run) -> None:
    """Every rank, last, also after a failure: release what the plugin holds."""


@hookspec(firstresult=True)
def export_model(model: nn.Module, folder: Path, run: Run) -> nn.Module | None:
    """One process, with all the trained weights: return the plain model that `folder` will hold.

    With `run.export=adapter` that model is not saved, and a plugin with the trait `HAS_ADAPTER`
    writes its adapter to `folder`.
    """
