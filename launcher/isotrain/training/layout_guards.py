"""Refuses the plugins' optimizers and state that a layout would silently make wrong."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from isotrain.config.schema import Config
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError
from isotrain.training.parameter_groups import is_built_in, trial_step

_SHAPE = (8, 6)
_SEE_DOCS = "See run.trained in docs/writing-a-plugin.md."


def check_optimizer(optimizer: torch.optim.Optimizer, config: Config) -> None:
    """ZeRO, a tensor split and a pipeline in 16 bits hand an optimizer pieces of its matrices."""
    parallel = config.parallel
    bf16_pipeline = parallel.pipeline > 1 and config.train.precision == "bf16"
    in_pieces = {
        f"parallel.zero={parallel.zero}": parallel.zero > 0,
        f"parallel.tensor={parallel.tensor}": parallel.tensor > 1,
        f"parallel.expert={parallel.expert}": parallel.expert > 1,
        f"parallel.pipeline={parallel.pipeline}": bf16_pipeline,
    }
    causes = [setting for setting, applies in in_pieces.items() if applies]
    if is_built_in(optimizer) or not causes:
        return
    if not all(_works_by_element(optimizer, group) for group in optimizer.param_groups):
        raise UserError(
            f"{type(optimizer).__name__} does not work element by element, and with {causes[0]} it "
            "would get pieces of its matrices. Use a layout without that, or update whole matrices "
            f"in after_update. {_SEE_DOCS}"
        )


def _works_by_element(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether a small matrix is updated as its flattened pieces are. True if we cannot tell."""
    if not group["params"]:
        return True
    device = group["params"][0].device
    values = torch.randn(3, *_SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            whole, again = (_weight_changes(optimizer, group, [values]) for _ in range(2))
        except Exception:  # It may need the model's own parameters.
            return True
        try:
            pieces = _weight_changes(optimizer, group, values.flatten(1).tensor_split([19], dim=1))
        except Exception:
            return False
    is_random = not torch.equal(whole, again)
    return is_random or bool((whole - pieces).norm() <= 1e-3 * whole.norm())


def _weight_changes(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], tensors: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Each tensor holds a parameter's first value, and then its gradient in each of two steps."""
    parameters = [torch.nn.Parameter(tensor[0].clone()) for tensor in tensors]
    groups, state = [group | {"params": parameters, "lr": 0.1}], defaultdict[Any, Any](dict)
    for step in (1, 2):
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.grad = tensor[step].clone()
        trial_step(optimizer, groups, state)
    changes = [p.detach() - tensor[0] for p, tensor in zip(parameters, tensors, strict=True)]
    return torch.cat([change.flatten() for change in changes])


def check_saved_state(run: Run) -> None:
    """Only rank 0's state is saved, so it must not be one rank's part of the model's weights.

    Every rank must call this after the first step, since a plugin may have no state before it,
    and the first checkpoint may be hours away.
    """
    parallel = run.config.parallel
    if parallel.model_parallel_size == 1 and parallel.zero < 3:
        return
    states = run.plugins.by_plugin("save_state", run=run)
    for plugin in run.plugins.implementers("save_state"):
        kept = dict(_by_parameter(states.get(plugin), run.trained.shapes))
        # ZeRO-3 leaves parameters empty, and under a split the ranks' tensors differ.
        sizes = run.grid.gather(sum(tensor.numel() for tensor in kept.values()))
        sums = run.grid.gather(sum(float(t.double().nan_to_num().sum()) for t in kept.values()))
        (empty,) = run.grid.any(any(tensor.numel() == 0 for tensor in kept.values()))
        if empty or len(set(zip(sizes, sums, strict=True))) > 1:
            raise UserError(
                f"Plugin {plugin} saves a tensor for each parameter of run.model, which under this "
                "layout is one rank's part of the model. Use parallel.zero up to 2 with no split, "
                f"or keep that state in run.trained.shards(KEY). {_SEE_DOCS}"
            )


def _by_parameter(state: Any, names: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if not isinstance(state, dict):
        return
    for key, value in state.items():
        if key in names and isinstance(value, torch.Tensor):
            yield key, value
        yield from _by_parameter(value, names)
