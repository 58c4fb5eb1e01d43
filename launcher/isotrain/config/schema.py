"""The whole config, as frozen dataclasses."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from isotrain.config.options import Mark, option
from isotrain.config.registry import Registry
from isotrain.config.sections.cluster import ClusterConfig
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.optimization import Optimizer, Schedule
from isotrain.config.sections.task import Task
from isotrain.config.sections.training import (
    CheckpointConfig,
    EvalConfig,
    ParallelConfig,
    RunConfig,
    TrainConfig,
)

GROUPS = {
    "task": Registry("task", Task, files=True),
    "optimizer": Registry("optimizer", Optimizer, files=True),
    "schedule": Registry("schedule", Schedule, files=True),
    "cluster": Registry("cluster", ClusterConfig),
}


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: Task = field(default_factory=lambda: GROUPS["task"]["auto"]())
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: Optimizer = field(default_factory=lambda: GROUPS["optimizer"]["adamw"]())
    schedule: Schedule = field(default_factory=lambda: GROUPS["schedule"]["cosine"]())
    cluster: ClusterConfig = field(default_factory=lambda: GROUPS["cluster"]["local"]())
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    run: RunConfig = field(default_factory=RunConfig)
    plugins: Any = None
    deepspeed: dict[str, Any] = option({}, "Settings passed to DeepSpeed.", mark=Mark.LAYOUT)
    deepspeed_file: str | None = option(None, "A DeepSpeed JSON file.", mark=Mark.LAYOUT)

    def with_task(self, name: str) -> "Config":
        """The config with `task=auto` replaced by the task of this name. Any other task stays."""
        auto = self.task.name == "auto"
        return replace(self, task=GROUPS["task"][name](name=name)) if auto else self

    @property
    def rows_per_step(self) -> int:
        """The most rows that a step trains on. A task may make several from each stored row."""
        return self.train.global_batch * self.task.rollouts_per_row

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.rows_per_step / self.data_parallel)

    @property
    def data_parallel(self) -> int:
        """How many ranks take different rows."""
        return self.replicas // self.parallel.context * self.parallel.expert

    @property
    def replicas(self) -> int:
        """How many ranks compute with the same parameters. ZeRO shards over these."""
        return self.cluster.world_size // self.parallel.model_parallel_size

    @property
    def degrees(self) -> dict[str, int]:
        """The size of each parallel axis. Their product is the number of ranks."""
        splits = {k: getattr(self.parallel, k) for k in ("context", "expert", "tensor", "pipeline")}
        return {"data": self.replicas // self.parallel.context} | splits
