"""Tries a split before launch: a small copy of the model must give the same gradients when split.

Tensor ranks are threads here, and a thread runs its stages one after another.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from isotrain.distributed.splits.collectives import SEQUENCE, RankGroup
from isotrain.distributed.splits.cut import add_up_partial_gradients, cut_model
from isotrain.distributed.splits.regions import decoder_layers
from isotrain.model.description import ModelDescription
from isotrain.model.miniature import trial_inputs
from isotrain.model.parameter_shard import LocalParameter
from isotrain.model.shrink import LENGTH
from isotrain.preflight.probes.probe import NO_SMALL_COPY, small_copy
from isotrain.support.comparison import relative_error
from isotrain.support.errors import UserError
from isotrain.support.threads import one_thread

_TOLERANCE = 1e-3  # of a gradient's norm
_TIMEOUT = 120  # seconds that a thread waits for a peer that has taken another path


@dataclass(frozen=True)
class WholeModel:
    """A small model with weights, and the gradients that it gives when it is whole."""

    model: Any
    inputs: dict[str, Any]
    gradients: dict[str, torch.Tensor]


@one_thread()
def whole_model(
    description: ModelDescription, layers: int, tensor: int = 1, most: int = 200_000_000
) -> WholeModel | None:
    """None if we do not know how to shrink the model to at most this many parameters."""
    if (model := small_copy(description, layers, tensor=tensor, most=most)) is None:
        return None
    tokens, shape = model.config.get_text_config().vocab_size, (2, (LENGTH // tensor + 2) * tensor)
    ids = torch.randint(tokens, shape, generator=torch.Generator().manual_seed(0))
    inputs = trial_inputs(description.task, ids)
    try:
        whole = copy.deepcopy(model)
        whole(**inputs).loss.backward()
    except Exception:
        return None
    return WholeModel(model, inputs, {name: _gradient(p) for name, p in whole.named_parameters()})


@one_thread()
def split_fault(
    probe: WholeModel | None,
    degree: int = 1,
    sequence: bool = False,
    ranges: Sequence[range] | None = None,
    experts: bool = False,
) -> str | None:
    """How these tensor ranks or stages differ from the whole model; None if they do not."""
    if probe is None:
        return NO_SMALL_COPY
    if ranges and ranges[-1].stop != len(decoder_layers(probe.model) or ()):
        return "its depth cannot be kept"

    def trial(peers: RankGroup) -> str | None:
        parameters = _forward_and_backward(probe, ranges, peers, sequence, experts)
        return _wrong_gradient(probe, parameters)

    return in_threads(degree, trial)


def in_threads(degree: int, trial: Callable[[RankGroup], str | None]) -> str | None:
    """Run `trial` with a thread for each rank. Returns the first fault that any reports."""
    meeting = _SharedState(threading.Barrier(degree, timeout=_TIMEOUT))

    def run(rank: int) -> str | None:
        try:
            return trial(_ThreadGroup(rank, degree, meeting))
        except threading.BrokenBarrierError:
            return "its ranks fall out of step"
        except UserError:  # Its message already gives the cause and the fix.
            meeting.barrier.abort()
            raise
        except Exception as error:
            meeting.errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
            meeting.barrier.abort()
            return None

    with ThreadPoolExecutor(degree) as pool:
        faults = list(pool.map(run, range(degree)))
    return next(filter(None, (*meeting.errors, *faults)), None)


def _forward_and_backward(
    probe: WholeModel,
    ranges: Sequence[range] | None,
    peers: RankGroup,
    sequence: bool,
    experts: bool,
) -> list[LocalParameter]:
    """The parameters of all stages of this tensor rank, with the gradients of one pass."""
    stages: Sequence[range | None] = ranges or [None]
    local_parameters = []
    output: Any = None
    for layers in stages:
        model = copy.deepcopy(probe.model)
        split = cut_model(model, peers, sequence, layers, experts=experts)
        add_up_partial_gradients(split.local_parameters, peers)
        local_parameters += split.local_parameters
        if split.stage:
            output = split.stage.forward(None if split.stage.first else output.view, **probe.inputs)
        else:
            output = model(**probe.inputs)
    # Expert ranks add up their gradients, and here they all have the same rows.
    (output.loss / (peers.size if experts else 1)).backward()
    return local_parameters


def _wrong_gradient(probe: WholeModel, local_parameters: Sequence[LocalParameter]) -> str | None:
    found: dict[str, Any] = {}
    for local in local_parameters:
        found[local.name] = found.get(local.name, 0) + _gradient(local.parameter)
    # Some gradients, such as that of the keys' bias, are nothing but rounding.
    noise = 1e-2 * max(float(gradient.norm()) for gradient in probe.gradients.values())
    for local in local_parameters:
        expected = local.part_of(probe.gradients[local.name])
        if not relative_error(found[local.name], expected, floor=noise) <= _TOLERANCE:
            return f"the gradient of {local.name} changes"
    return None


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


@dataclass(frozen=True)
class _SharedState:
    barrier: threading.Barrier
    offered: dict[int, torch.Tensor] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


class _ThreadGroup(RankGroup):
    def all(self, own: torch.Tensor) -> list[torch.Tensor]:
        meeting = self.group
        meeting.offered[self.rank] = own
        meeting.barrier.wait()
        parts = [meeting.offered[rank].clone() for rank in range(self.size)]
        meeting.barrier.wait()
        return parts

    def all_to_all(self, rows: torch.Tensor, sent: list[int], expected: list[int]) -> torch.Tensor:
        pairs = zip(self.all(rows), self.all(torch.tensor(sent)), strict=True)
        return torch.cat([part.split(sizes.tolist())[self.rank] for part, sizes in pairs])

    def reduce_scatter_positions(self, term: torch.Tensor) -> torch.Tensor:
        return self.own(self.sum(term), SEQUENCE).clone()

    def _reduced(self, term: torch.Tensor, operation: Any) -> torch.Tensor:
        terms = torch.stack(self.all(term))
        return terms.amax(0) if operation == dist.ReduceOp.MAX else terms.sum(0)
