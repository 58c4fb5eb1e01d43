"""`train.exact`: DeepSpeed runs the passes, and the sums and the update are made here."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch import Tensor, nn

from isotrain.config.merging import merged
from isotrain.distributed.deepspeed.reduction import switch_off_reduction
from isotrain.distributed.exact.conditions import (
    check_conditions,
    conditions,
    make_repeatable,
    trained_weights_digest,
)
from isotrain.distributed.exact.fixed_point import FixedPointSums
from isotrain.distributed.exact.sum_storage import (
    ShardedSums,
    ToIntegers,
    WholeSums,
    pieces,
    shards_sums,
)
from isotrain.distributed.update import Update
from isotrain.model.parameter_shard import LocalParameter, Shard
from isotrain.runtime.run import Run


class ExactOptimizer(torch.optim.Optimizer):
    """Holds the groups and the state, where DeepSpeed and the checkpoints look for them."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure:
            closure()


def fix_order_of_sums(model: nn.Module) -> None:
    """Make every layout add up floats in ZeRO-3's order.

    ZeRO-3's linear layers round before they add the bias. It also gives each module's inputs and
    outputs an autograd node of their own, which changes how a tensor's gradients are grouped.
    """
    nn.functional.linear = zero3_linear_wrap
    for module in model.modules():
        module.register_forward_pre_hook(lambda _, arguments: _viewed(arguments))
        module.register_forward_hook(lambda _, arguments, output: _viewed(output))


def _viewed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_viewed, value))
    return value.view_as(value) if type(value) is Tensor and value.requires_grad else value


class ExactUpdate(Update):
    def __init__(self, run: Run, manifest: dict[str, Any]) -> None:
        super().__init__(run, manifest)
        self._tied_group: Any = None
        make_repeatable(run, manifest.get("exact"))

    def configure_deepspeed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Keep no module in fp32 at the model's request, since only ZeRO-3 would honour that."""
        return merged(settings, {"data_types": {"keep_in_fp32_modules": []}})

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        fix_order_of_sums(self._run.model)
        return ExactOptimizer(groups, self._run.config.optimizer.lr)

    def attach(self, engine: Any, local_parameters: Sequence[LocalParameter]) -> None:
        super().attach(engine, local_parameters)
        run, state = self._run, engine.state
        switch_off_reduction(engine.deepspeed)
        engine.sums.parameters = []  # Each gradient is taken away as soon as it is computed.
        trained = [local for local in local_parameters if local.parameter.requires_grad]
        self._shared = [local.name for local in trained if local.shared]
        by_rank: list[Any] = run.grid.gather_objects([local.name for local in trained])
        names = sorted({name for rank_names in by_rank for name in rank_names})
        model = next(m for m in run.model.modules() if hasattr(m, "get_input_embeddings"))
        embedding, embedding_name = model.get_input_embeddings(), None
        for local in trained:
            local.parameter.register_post_accumulate_grad_hook(partial(self._take, local.name))
            if isinstance(embedding, nn.Embedding) and local.parameter is embedding.weight:
                embedding.register_forward_hook(partial(self._hook_lookup, local), prepend=True)
                embedding_name = local.name

        def storage(convert: ToIntegers) -> WholeSums | ShardedSums:
            bucket = engine.deepspeed.zero_reduce_bucket_size()
            if shards_sums(run.config, sum(math.prod(local.shape) for local in trained), bucket):
                return ShardedSums(
                    trained, run.grid, run.device, convert, state.shards, embedding_name, bucket
                )
            return WholeSums(trained, run.grid, run.device, convert)

        self.sums = FixedPointSums(storage, names, run.config.rows_per_step, run.grid, run.device)
        if stored := self._manifest.get("exact"):
            self.sums.exponents = dict(stored["exponents"])

    def before_training(self) -> None:
        check_conditions(self._run, self._manifest.get("exact"))

    def loss_weight(self, denominator: float) -> float:
        return 1 / denominator

    def before_passes(self) -> None:
        self.sums.clear()

    def after_pass(self) -> None:
        self.sums.storage.end_pass()

    def join_stages(self, shared: Sequence[nn.Parameter], tied_group: Any) -> None:
        self._tied_group = tied_group  # `finish` reduces the sums, once it knows they are valid.

    def metrics(self) -> dict[str, Any]:
        return {"digest": trained_weights_digest(self._run)}

    def state_dict(self) -> dict[str, Any]:
        state = {"conditions": conditions(self._run), "exponents": dict(self.sums.exponents)}
        return super().state_dict() | {"exact": state}

    def summary(self, last_metrics: dict[str, Any]) -> dict[str, Any]:
        return {"exact": conditions(self._run) | {"digest": last_metrics.get("digest")}}

    def _take(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            self.sums.storage.add(name, gradient.to_dense())

    def _hook_lookup(
        self, local: LocalParameter, module: nn.Module, arguments: Any, output: Any
    ) -> None:
        """Take the lookup's gradient before autograd adds a tied output layer's to it in floats.

        A pipeline has the two layers on different ranks, so it can add them only as integers.
        """

        def take(gradients: Any, _: Any) -> Any:
            self.sums.storage.add_lookup(local.name, gradients[0], arguments[0])
            self.unused.mark_used(local.name)
            return (None,)

        node = output.grad_fn
        while node is not None and not node.name().startswith("EmbeddingBackward"):
            node = next((child for child, _ in node.next_functions if child is not None), None)
        if node is not None:
            node.register_hook(take)

    def finish(self, deepspeed_step: Callable[[], None]) -> tuple[float, bool]:
        if (status := self.sums.check_ranges()) != "good":
            return math.nan, status == "retry"
        self.sums.storage.reduce(self._shared, self._tied_group)
        if math.isfinite(norm := self.sums.norm()) and norm <= self.limit:
            limit = self._run.config.train.clip or math.inf
            self._state.optimizer.step(partial(self._update, min(1.0, limit / (norm + 1e-6))))
            self._state.refresh_model()
        self.sums.fit_exponents()
        return norm, False

    @torch.no_grad()
    def _update(self, clipping: float) -> None:
        optimizer, options = self._state.optimizer, self._run.config.optimizer
        for master in {shard.master for shard in self._state.shards}:
            optimizer.state[master]["step"] = optimizer.state[master].get("step", 0) + 1
        for shard in self._state.shards:
            group, state = self._state.group_of(shard.master), optimizer.state[shard.master]
            step = state["step"] - self.unused.missed_steps[shard.local.name]
            decay = group["weight_decay"]
            if shard.local.name in self.unused.names:
                # Updating no element creates the state, so that every rank saves the same keys.
                none = Shard(shard.local, shard.start, shard.start, shard.master, shard.offset)
                empty = none.view_in(shard.master)
                options.update_exactly(empty, empty, _PieceState(none, state), step, 0.0, decay)
                continue
            for piece in pieces(shard.start, shard.stop, shard.master.device):
                offset = shard.offset + piece.start - shard.start
                part = Shard(shard.local, piece.start, piece.stop, shard.master, offset)
                gradient = self.sums.gradient(shard.local.name, piece, clipping)
                weight = part.view_in(shard.master)
                options.update_exactly(
                    weight, gradient, _PieceState(part, state), step, group["lr"], decay
                )


class _PieceState:
    """The optimizer's state for a piece, by key."""

    def __init__(self, part: Shard, state: dict[str, Any]) -> None:
        self._part, self._state = part, state

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._state:
            self._state[key] = torch.zeros_like(self._part.master)
        return self._part.view_in(self._state[key])
