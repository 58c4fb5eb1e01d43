"""Expert parallelism: each rank holds some of a mixture's experts, and tokens travel to them.

Every rank has different rows, so the gradients of replicated parameters are summed over the ranks.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.data.batches.collate import to_device
from isotrain.distributed.splits.calls import wrap_forward
from isotrain.distributed.splits.collectives import RankGroup, exchange
from isotrain.distributed.splits.regions import decoder_layers
from isotrain.distributed.splits.tensor_parallel import TensorSplit
from isotrain.model.dropout.keyed import has_dropout
from isotrain.model.parameter_shard import Cut
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError

_LOAD = "_isotrain_load"  # the tokens that this rank has sent to each expert in the present step
_PLANNED_LOAD = 1.5  # times its even share of the tokens, on the busiest rank


def planned_experts(model: Any) -> dict[Any, list[str]]:
    """Each layer's stacked experts, with the attributes that transformers' plan divides."""
    plan = getattr(model.config.get_text_config(), "base_model_ep_plan", None) or {}
    divided = [key.partition(".*.")[2] for key, style in plan.items() if style == "grouped_gemm"]
    found = {}
    for layer in decoder_layers(model) or ():
        for path, module in layer.named_modules():
            prefix = re.sub(r"\b\d+\b", "*", path) + "."
            names = [key.removeprefix(prefix) for key in divided]
            attributes = [name for name in names if "." not in name]
            if attributes and hasattr(module, "_apply_gate"):
                found[module] = [name for name in attributes if hasattr(module, name)]
    return found


def split_experts(model: Any, group: RankGroup) -> TensorSplit:
    """Install the exchanges, and say how to cut the parameters."""
    cuts: dict[nn.Parameter, Cut] = {}
    for experts, attributes in planned_experts(model).items():
        count, cut = experts.num_experts, group.cut(0, experts.num_experts)
        if has_dropout(experts):
            raise UserError(
                "parallel.expert cannot key dropout inside the experts, whose tokens come from "
                "other ranks. Set that dropout to 0, or use parallel.zero in its place."
            )
        for name, child in experts.named_children():
            if hasattr(child, "take_experts"):
                child.take_experts(cut.start, cut.stop)
            elif name in attributes or name.endswith("_addend"):
                raise UserError(
                    f"A plugin has put a {type(child).__name__} among the experts, and nothing "
                    "says how it splits. Use parallel.zero in place of parallel.expert."
                )
        cuts |= {p: cut for name, p in experts._parameters.items() if name in attributes}
        experts.num_experts = cut.stop - cut.start
        wrap_forward(experts, partial(_dispatched, experts, count, group))
    return TensorSplit(cuts, set(model.parameters()) - cuts.keys())


@torch.compiler.disable
def _dispatched(
    experts: Any,
    count: int,
    group: RankGroup,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Send each token to its experts' ranks and back. None is dropped, so counts are sent first."""
    tokens, choices = top_k_index.shape
    order = top_k_index.flatten().argsort(stable=True)
    loads = _loads(top_k_index, count, group)
    if experts.training:
        vars(experts)[_LOAD] = vars(experts).get(_LOAD, 0) + loads[group.rank]
    by_owner = np.split(loads, [group.cut(0, count, n).start for n in range(1, group.size)], 1)
    arriving = by_owner[group.rank]  # tokens by sending rank and local expert
    sent = [int(owner_loads[group.rank].sum()) for owner_loads in by_owner]
    expected = arriving.sum(1).tolist()
    dispatch = partial(group.all_to_all, sent=sent, expected=expected)
    combine = partial(group.all_to_all, sent=expected, expected=sent)

    rows = exchange(hidden_states[order // choices], forward=dispatch, backward=combine)
    # A rank that gets no token must still have gradients, so every rank adds a dummy row.
    rows = nn.functional.pad(rows, (0, 0, 0, 1))
    local_experts = np.tile(np.arange(arriving.shape[1]), group.size).repeat(arriving.flatten())
    numbers = to_device(torch.from_numpy(np.append(local_experts, 0)), rows.device)[:, None]
    rows = forward(rows, numbers, rows.new_ones(len(rows), 1))[:-1]
    rows = exchange(rows, forward=combine, backward=dispatch)
    by_token = rows[order.argsort()].view(tokens, choices, -1)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _loads(chosen: Tensor, count: int, group: RankGroup) -> np.ndarray:
    """How many tokens each rank has for each expert."""
    if getattr(group.group, "is_planned", False):
        return _planned_loads(chosen, count, group)
    # `bincount` would wait for the device a second time.
    choices = chosen.flatten()
    counts = chosen.new_zeros(count).scatter_add_(0, choices, torch.ones_like(choices))
    return torch.stack(group.all(counts)).cpu().numpy()


def _planned_loads(chosen: Tensor, count: int, group: RankGroup) -> np.ndarray:
    """The loads that `plan` assumes: even, except that on a GPU this rank's experts get more."""
    loads = np.tile(np.diff(np.arange(count + 1) * chosen.numel() // count), (group.size, 1))
    if not group.group.is_gloo:
        cut, others = group.cut(0, count), np.arange(group.size) != group.rank
        factor = (_PLANNED_LOAD * group.size - 1) / (group.size - 1)
        loads[others, cut.start : cut.stop] = factor * loads[others, cut.start : cut.stop]
    return loads


def take_expert_load(run: Run) -> dict[str, float]:
    """How evenly the last step's tokens chose the experts. Every rank must call this."""
    if run.grid.expert_ranks == 1:
        return {}
    modules = run.model.named_modules()
    loads = {name: vars(module).pop(_LOAD) for name, module in modules if _LOAD in vars(module)}
    totals: Any = Counter()
    for rank_loads in run.grid.gather_objects(loads):
        totals.update(rank_loads)
    return {
        "expert_load": max(float(load.max() / load.mean()) for load in totals.values()),
        "idle_experts": sum(int((load == 0).sum()) for load in totals.values()),
    }
