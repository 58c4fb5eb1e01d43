"""Isotrain's whole public API. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any

from isotrain.version import __version__ as __version__

if TYPE_CHECKING:
    from isotrain.attention.boundaries import Boundaries as Boundaries
    from isotrain.batches.collate import MicroBatch as MicroBatch
    from isotrain.check import Check as Check
    from isotrain.compose.recipe_text import compose_recipe as compose_recipe
    from isotrain.compose.recipe_text import read_settings as read_settings
    from isotrain.compose.recipe_text import write_recipe as write_recipe
    from isotrain.config.metrics import Metric as Metric
    from isotrain.config.metrics import check_judge as check_judge
    from isotrain.config.metrics import goal_of as goal_of
    from isotrain.config.options import Mark as Mark
    from isotrain.config.options import option as option
    from isotrain.config.schema import Config as Config
    from isotrain.config.sections.cluster import ClusterConfig as ClusterConfig
    from isotrain.config.sections.optimization import Optimizer as Optimizer
    from isotrain.config.sections.optimization import Schedule as Schedule
    from isotrain.config.sections.task import Scores as Scores
    from isotrain.config.sections.task import Task as Task
    from isotrain.context.cost import Memory as Memory
    from isotrain.context.cost import RankCost as RankCost
    from isotrain.context.cost import Traffic as Traffic
    from isotrain.context.generation import generate_texts as generate_texts
    from isotrain.context.manager import plugins_with as plugins_with
    from isotrain.context.run import Run as Run
    from isotrain.context.specs import MatrixProduct as MatrixProduct
    from isotrain.context.specs import StageTransfer as StageTransfer
    from isotrain.context.specs import hookimpl as hookimpl
    from isotrain.context.specs import hookspec as hookspec
    from isotrain.data.builtin_shapes import alpaca_row as alpaca_row
    from isotrain.data.builtin_shapes import completion_row as completion_row
    from isotrain.data.encoder import Encoder as Encoder
    from isotrain.data.rows import IGNORE as IGNORE
    from isotrain.data.rows import Row as Row
    from isotrain.data.shapes import Shape as Shape
    from isotrain.data.source_api import DataItem as DataItem
    from isotrain.data.source_api import RecordStream as RecordStream
    from isotrain.dropout.keyed import DropoutTiles as DropoutTiles
    from isotrain.engine.reduction import GradientShards as GradientShards
    from isotrain.engine.reduction import Span as Span
    from isotrain.errors import IsotrainError as IsotrainError
    from isotrain.errors import PluginError as PluginError
    from isotrain.errors import RunFailed as RunFailed
    from isotrain.errors import RunStopped as RunStopped
    from isotrain.errors import UserError as UserError
    from isotrain.flow import RunResult as RunResult
    from isotrain.flow import train as train
    from isotrain.job import ModelFacts as ModelFacts
    from isotrain.job import NotNeeded as NotNeeded
    from isotrain.launch.host import Launcher as Launcher
    from isotrain.launch.host import LaunchResult as LaunchResult
    from isotrain.models.authorship import has_third_party_code as has_third_party_code
    from isotrain.models.experts import ExpertProjection as ExpertProjection
    from isotrain.models.experts import expert_product as expert_product
    from isotrain.models.experts import expert_projections as expert_projections
    from isotrain.models.experts import needed_experts as needed_experts
    from isotrain.models.freezing import name_matches as name_matches
    from isotrain.models.freezing import stays_frozen as stays_frozen
    from isotrain.models.seeding import seeded_normal as seeded_normal
    from isotrain.models.seeding import seeded_uniform as seeded_uniform
    from isotrain.models.skeleton import task_head as task_head
    from isotrain.models.skeleton import trained_tower_layers as trained_tower_layers
    from isotrain.models.skeleton import transformer_layers as transformer_layers
    from isotrain.models.towers import in_tower as in_tower
    from isotrain.native import CannotBuild as CannotBuild
    from isotrain.native import native_library as native_library
    from isotrain.parallel.collectives import reduce_scatter as reduce_scatter
    from isotrain.parallel.shares import LayerShare as LayerShare
    from isotrain.self_check import check_kernel as check_kernel
    from isotrain.self_check import check_model_change as check_model_change
    from isotrain.self_check import has_room_for_8b as has_room_for_8b
    from isotrain.self_check import random_inputs as random_inputs

_HOMES = {
    "attention.boundaries": ("Boundaries",),
    "batches.collate": ("MicroBatch",),
    "compose.recipe_text": ("compose_recipe", "read_settings", "write_recipe"),
    "config.metrics": ("Metric", "check_judge", "goal_of"),
    "config.options": ("Mark", "option"),
    "config.schema": ("Config",),
    "config.sections.cluster": ("ClusterConfig",),
    "config.sections.optimization": ("Optimizer", "Schedule"),
    "config.sections.task": ("Scores", "Task"),
    "context.cost": ("Memory", "RankCost", "Traffic"),
    "context.generation": ("generate_texts",),
    "context.manager": ("plugins_with",),
    "context.run": ("Run",),
    "context.specs": ("MatrixProduct", "StageTransfer", "hookimpl", "hookspec"),
    "data.builtin_shapes": ("alpaca_row", "completion_row"),
    "data.encoder": ("Encoder",),
    "data.rows": ("IGNORE", "Row"),
    "data.shapes": ("Shape",),
    "data.source_api": ("DataItem", "RecordStream"),
    "dropout.keyed": ("DropoutTiles",),
    "engine.reduction": ("GradientShards", "Span"),
    "errors": ("IsotrainError", "PluginError", "RunFailed", "RunStopped", "UserError"),
    "flow": ("RunResult", "train"),
    "check": ("Check",),
    "job": ("ModelFacts", "NotNeeded"),
    "launch.host": ("Launcher", "LaunchResult"),
    "models.authorship": ("has_third_party_code",),
    "models.experts": (
        "ExpertProjection",
        "expert_product",
        "expert_projections",
        "needed_experts",
    ),
    "models.freezing": ("name_matches", "stays_frozen"),
    "models.seeding": ("seeded_normal", "seeded_uniform"),
    "models.skeleton": ("task_head", "trained_tower_layers", "transformer_layers"),
    "models.towers": ("in_tower",),
    "native": ("CannotBuild", "native_library"),
    "parallel.collectives": ("reduce_scatter",),
    "parallel.shares": ("LayerShare",),
    "self_check": ("check_kernel", "check_model_change", "has_room_for_8b", "random_inputs"),
}
__all__ = sorted(chain(*_HOMES.values()), key=lambda name: (not name.isupper(), name))


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
