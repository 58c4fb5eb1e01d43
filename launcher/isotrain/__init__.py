"""Isotrain's whole public API. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isotrain.version import __version__ as __version__

if TYPE_CHECKING:
    from isotrain.attention.boundaries import Boundaries
    from isotrain.batches.collate import MicroBatch
    from isotrain.config.options import Mark, option
    from isotrain.config.schema import Config
    from isotrain.config.sections.cluster import ClusterConfig
    from isotrain.config.sections.optimization import Optimizer, Schedule
    from isotrain.config.sections.task import Task
    from isotrain.context.cost import Memory, RankCost, Traffic
    from isotrain.context.manager import plugins_with
    from isotrain.context.products import MatrixProduct
    from isotrain.context.run import Run
    from isotrain.context.specs import hookimpl, hookspec
    from isotrain.context.transfer import StageTransfer
    from isotrain.data.encoder import Encoder
    from isotrain.data.rows import IGNORE, Row
    from isotrain.data.shapes import Shape
    from isotrain.data.source_api import DataItem, RecordStream
    from isotrain.engine.reduction import GradientShards, Span
    from isotrain.errors import IsotrainError, PluginError, RunFailed, RunStopped, UserError
    from isotrain.flow import RunResult, train
    from isotrain.job import Check, ModelFacts, NotNeeded
    from isotrain.launch.host import Launcher, LaunchResult
    from isotrain.models.seeding import seeded_normal, seeded_uniform
    from isotrain.models.skeleton import transformer_layers
    from isotrain.models.towers import in_tower
    from isotrain.native import CannotBuild, native_library
    from isotrain.parallel.collectives import reduce_scatter
    from isotrain.parallel.shares import LayerShare
    from isotrain.self_check import check_kernel, check_model_change, random_inputs

__all__ = [
    "IGNORE",
    "Boundaries",
    "CannotBuild",
    "Check",
    "ClusterConfig",
    "Config",
    "DataItem",
    "Encoder",
    "GradientShards",
    "IsotrainError",
    "LaunchResult",
    "Launcher",
    "LayerShare",
    "Mark",
    "MatrixProduct",
    "Memory",
    "MicroBatch",
    "ModelFacts",
    "NotNeeded",
    "Optimizer",
    "PluginError",
    "RankCost",
    "RecordStream",
    "Row",
    "Run",
    "RunFailed",
    "RunResult",
    "RunStopped",
    "Schedule",
    "Shape",
    "Span",
    "StageTransfer",
    "Task",
    "Traffic",
    "UserError",
    "check_kernel",
    "check_model_change",
    "hookimpl",
    "hookspec",
    "in_tower",
    "native_library",
    "option",
    "plugins_with",
    "random_inputs",
    "reduce_scatter",
    "seeded_normal",
    "seeded_uniform",
    "train",
    "transformer_layers",
]

_HOMES = {
    "flow": ("RunResult", "train"),
    "attention.boundaries": ("Boundaries",),
    "batches.collate": ("MicroBatch",),
    "config.options": ("Mark", "option"),
    "config.schema": ("Config",),
    "config.sections.cluster": ("ClusterConfig",),
    "launch.host": ("Launcher", "LaunchResult"),
    "config.sections.optimization": ("Optimizer", "Schedule"),
    "config.sections.task": ("Task",),
    "data.encoder": ("Encoder",),
    "data.rows": ("IGNORE", "Row"),
    "data.shapes": ("Shape",),
    "data.source_api": ("DataItem", "RecordStream"),
    "engine.reduction": ("GradientShards", "Span"),
    "errors": ("IsotrainError", "PluginError", "RunFailed", "RunStopped", "UserError"),
    "context.manager": ("plugins_with",),
    "context.specs": ("hookimpl", "hookspec"),
    "job": ("Check", "ModelFacts", "NotNeeded"),
    "models.seeding": ("seeded_normal", "seeded_uniform"),
    "models.skeleton": ("transformer_layers",),
    "models.towers": ("in_tower",),
    "native": ("CannotBuild", "native_library"),
    "parallel.collectives": ("reduce_scatter",),
    "parallel.shares": ("LayerShare",),
    "context.transfer": ("StageTransfer",),
    "context.cost": ("Memory", "RankCost", "Traffic"),
    "self_check": ("check_kernel", "check_model_change", "random_inputs"),
    "context.products": ("MatrixProduct",),
    "context.run": ("Run",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
