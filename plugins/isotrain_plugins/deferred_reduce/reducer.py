"""Adds up a step's gradients in fp32, and reduce-scatters the sums."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain import GradientShards, Run, reduce_scatter
from isotrain_plugins.deferred_reduce.buckets import Bucket, plan_buckets


class Reducer:
    def __init__(self, run: Run, bucket_bytes: int) -> None:
        self._shards = GradientShards(run)
        self._grid, self._device = run.grid, run.device
        self.wire_dtype = self._shards.wire_dtype
        self.counts: Counter[str] = Counter()  # over all steps
        self.most_held_bytes = 0
        self._sums: dict[int, Tensor] = {}
        self._additions: Counter[int] = Counter()

        ranks = self._grid.data_ranks
        shares: list[Any] = [None] * ranks
        local_spans = [astuple(span) for span in self._shards.spans]
        dist.all_gather_object(shares, local_spans, group=self._grid.data_group)
        width = max(1, bucket_bytes // self.wire_dtype.itemsize // ranks)
        self._buckets = plan_buckets(shares, width)
        self.elements = sum(stop - start for share in shares for _, start, stop in share)
        for number, parameter in enumerate(self._shards.parameters):
            if number not in self._shards.shared:
                parameter.register_post_accumulate_grad_hook(partial(self._add, number))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's backward passes. After a failure nothing is sent, so no rank waits."""
        self._sums.clear()
        self._additions.clear()
        yield
        for number in self._shards.shared:
            self._add(number, self._shards.parameters[number])
        held = sum(total.nbytes for total in self._sums.values())
        self.most_held_bytes = max(self.most_held_bytes, held)
        self.counts.update(steps=1, micro_batches=max(self._additions.values(), default=0))
        with torch.no_grad(), self._shards.filling() as spans:
            self._reduce(spans)

    def _add(self, number: int, parameter: nn.Parameter) -> None:
        """Autograd has already merged the uses of a tied or repeated parameter."""
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        self._additions[number] += 1
        if number in self._sums:
            self._sums[number].add_(gradient)
        else:
            self._sums[number] = gradient.to_dense().float().contiguous()

    def _reduce(self, spans: list[Tensor]) -> None:
        ranks = self._grid.data_ranks
        # A stage of a pipeline may have nothing to train.
        size = ranks * max((bucket.width for bucket in self._buckets), default=0)
        outgoing = torch.empty(size, dtype=self.wire_dtype, device=self._device)
        native = dist.get_backend(self._grid.data_group) == "nccl"
        incoming = outgoing.new_empty(size // ranks if native else size)
        for bucket in self._buckets:
            rows = outgoing[: ranks * bucket.width].view(ranks, bucket.width)
            self._pack(bucket, rows)
            if native:
                total = incoming[: bucket.width]
                reduce_scatter(total, rows.view(-1), self._grid.data_group)
            else:
                total = self._swap_rows(rows, incoming[: rows.numel()].view_as(rows))
            for piece in bucket.rows[self._grid.data_rank]:
                target = spans[piece.span].narrow(0, piece.offset, piece.size)
                target.copy_(total.narrow(0, piece.column, piece.size))
            self.counts.update(collectives=1, bytes=rows[1:].nbytes)

    def _swap_rows(self, rows: Tensor, parts: Tensor) -> Tensor:
        """A reduce-scatter for gloo, whose built-in one is an all-reduce at twice the bytes.

        Receives are posted first. gloo's all-to-all sends first, so a rank's ready-to-receive
        message queues behind its outgoing data, and the link is used in one direction at a time.
        """
        group, rank, ranks = self._grid.data_group, self._grid.data_rank, len(rows)
        peers = [(rank + distance) % ranks for distance in range(1, ranks)]
        transfers = [dist.irecv(parts[peer], group=group, group_src=peer) for peer in peers]
        transfers += [dist.isend(rows[peer], group=group, group_dst=peer) for peer in peers]
        total = rows[rank].float()
        for transfer in filter(None, transfers):
            transfer.wait()
        for peer in peers:
            total.add_(parts[peer])
        return total

    def _pack(self, bucket: Bucket, rows: Tensor) -> None:
        """Dividing before the sum keeps fp16 in range."""
        for row, pieces in zip(rows, bucket.rows, strict=True):
            for piece in pieces:
                target = row.narrow(0, piece.column, piece.size)
                if (total := self._sums.get(piece.parameter)) is None:
                    target.zero_()  # no gradient on this rank; another may have one
                else:
                    source = total.view(-1).narrow(0, piece.start, piece.size)
                    torch.div(source, len(rows), out=target)
            row[sum(piece.size for piece in pieces) :].zero_()
        for parameter in bucket.finished:
            self._sums.pop(parameter, None)
