"""The task's teacher on a rank: frozen, without plugins, and split as the student is."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from isotrain.data.batches.collate import MicroBatch
from isotrain.distributed.deepspeed.zero3 import Sharder
from isotrain.distributed.splits.split import split_model
from isotrain.distributed.splits.stage import place_stand_ins
from isotrain.model.frozen import describe_teacher
from isotrain.objectives.cross_entropy import Head
from isotrain.objectives.distillation import TeacherOutput, teacher_output
from isotrain.runtime.build import load_initial_weights, transformed_skeleton
from isotrain.runtime.job import TeacherFacts
from isotrain.runtime.run import Run


class Teacher:
    """Every rank makes one, and makes the same calls."""

    def __init__(self, student: Run, facts: TeacherFacts, sharder: Sharder | None = None) -> None:
        self._run = run = Run(
            student.config,
            student.dir,
            partial(describe_teacher, facts.options),
            student.device,
            grid=student.grid,
            note=lambda text: None,
            phase=lambda text: student.phase(f"{text} of the teacher"),
            attention=facts.attention,
        )
        model = transformed_skeleton(run)
        split = split_model(model, run)
        model.requires_grad_(False).eval()
        load_initial_weights(run, split.local_parameters, sharder)
        self._stage, self._head = split.stage, Head(**facts.head)
        self._forward = sharder.frozen_engine(model) if sharder else model
        self._waiting: deque[TeacherOutput] = deque()
        if split.stage:
            place_stand_ins(split.stage, run.device)
            self._forward = partial(split.stage.forward, self._receive)

    def __call__(self, batch: MicroBatch) -> TeacherOutput:
        return self._waiting.popleft() if self._stage else self._output(batch)

    @torch.no_grad()
    def pass_through_stages(self, batches: Sequence[MicroBatch]) -> None:
        """Run a step's micro-batches ahead of the student's. The outputs wait on the host."""
        run = self._run
        for batch in (batch.to(run.device) for batch in batches):
            if self._stage and self._stage.last:
                output = self._output(batch)
                self._waiting.append(replace(output, states=output.states.cpu()))
                continue
            hidden = run.with_boundaries(self._forward, batch)(**batch.inputs, use_cache=False)
            dist.send_object_list([hidden.dtype], self._peer(1), run.grid.control_group)
            dist.send(hidden.contiguous(), self._peer(1))

    def _output(self, batch: MicroBatch) -> TeacherOutput:
        forward = self._run.with_boundaries(self._forward, batch)
        return teacher_output(self._run.model, self._head, forward, batch)

    def _receive(self, shape: torch.Size) -> torch.Tensor:
        dtype: list[Any] = [None]
        dist.recv_object_list(dtype, self._peer(-1), self._run.grid.control_group)
        hidden = torch.empty(shape, dtype=dtype[0], device=self._run.device)
        dist.recv(hidden, self._peer(-1))
        return hidden

    def _peer(self, stages_on: int) -> int:
        return self._run.grid.rank_at(self._run.grid.stage + stages_on)
