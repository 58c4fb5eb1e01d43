"""Isotrain's whole public API. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any

from isotrain.support.version import __version__ as __version__

if TYPE_CHECKING:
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
    from isotrain.data.batches.collate import MicroBatch as MicroBatch
    from isotrain.data.builtin_shapes import alpaca_row as alpaca_row
    from isotrain.data.builtin_shapes import completion_row as completion_row
    from isotrain.data.encoder import Encoder as Encoder
    from isotrain.data.rows import IGNORE as IGNORE
    from isotrain.data.rows import Row as Row
    from isotrain.data.shapes import Shape as Shape
    from isotrain.data.source_api import DataItem as DataItem
    from isotrain.data.source_api import RecordStream as RecordStream
    from isotrain.distributed.deepspeed.reduction import GradientShards as GradientShards
    from isotrain.distributed.deepspeed.reduction import Span as Span
    from isotrain.distributed.splits.collectives import reduce_scatter as reduce_scatter
    from isotrain.distributed.splits.shares import LayerShare as LayerShare
    from isotrain.flow import RunResult as RunResult
    from isotrain.flow import train as train
    from isotrain.launch.host import Launcher as Launcher
    from isotrain.launch.host import LaunchResult as LaunchResult
    from isotrain.model.attention.boundaries import Boundaries as Boundaries
    from isotrain.model.authorship import has_third_party_code as has_third_party_code
    from isotrain.model.dropout.keyed import DropoutTiles as DropoutTiles
    from isotrain.model.experts import ExpertProjection as ExpertProjection
    from isotrain.model.experts import expert_product as expert_product
    from isotrain.model.experts import expert_projections as expert_projections
    from isotrain.model.experts import needed_experts as needed_experts
    from isotrain.model.freezing import name_matches as name_matches
    from isotrain.model.freezing import stays_frozen as stays_frozen
    from isotrain.model.seeding import seeded_normal as seeded_normal
    from isotrain.model.seeding import seeded_uniform as seeded_uniform
    from isotrain.model.skeleton import task_head as task_head
    from isotrain.model.skeleton import trained_tower_layers as trained_tower_layers
    from isotrain.model.skeleton import transformer_layers as transformer_layers
    from isotrain.model.towers import in_tower as in_tower
    from isotrain.runtime.cost import Memory as Memory
    from isotrain.runtime.cost import RankCost as RankCost
    from isotrain.runtime.cost import Traffic as Traffic
    from isotrain.runtime.decoding import generate_texts as generate_texts
    from isotrain.runtime.hooks import MatrixProduct as MatrixProduct
    from isotrain.runtime.hooks import StageTransfer as StageTransfer
    from isotrain.runtime.hooks import hookimpl as hookimpl
    from isotrain.runtime.hooks import hookspec as hookspec
    from isotrain.runtime.job import ModelFacts as ModelFacts
    from isotrain.runtime.job import NotNeeded as NotNeeded
    from isotrain.runtime.plugin_manager import plugins_with as plugins_with
    from isotrain.runtime.policy import Completion as Completion
    from isotrain.runtime.policy import Policy as Policy
    from isotrain.runtime.run import Run as Run
    from isotrain.support.check import Check as Check
    from isotrain.support.comparison import check_kernel as check_kernel
    from isotrain.support.comparison import check_model_change as check_model_change
    from isotrain.support.comparison import has_room_for_8b as has_room_for_8b
    from isotrain.support.comparison import random_inputs as random_inputs
    from isotrain.support.errors import IsotrainError as IsotrainError
    from isotrain.support.errors import PluginError as PluginError
    from isotrain.support.errors import RunFailed as RunFailed
    from isotrain.support.errors import RunStopped as RunStopped
    from isotrain.support.errors import UserError as UserError
    from isotrain.support.native import CannotBuild as CannotBuild
    from isotrain.support.native import native_library as native_library

_HOMES = {
    "compose.recipe_text": ("compose_recipe", "read_settings", "write_recipe"),
    "config.metrics": ("Metric", "check_judge", "goal_of"),
    "config.options": ("Mark", "option"),
    "config.schema": ("Config",),
    "config.sections.cluster": ("ClusterConfig",),
    "config.sections.optimization": ("Optimizer", "Schedule"),
    "config.sections.task": ("Scores", "Task"),
    "data.batches.collate": ("MicroBatch",),
    "data.builtin_shapes": ("alpaca_row", "completion_row"),
    "data.encoder": ("Encoder",),
    "data.rows": ("IGNORE", "Row"),
    "data.shapes": ("Shape",),
    "data.source_api": ("DataItem", "RecordStream"),
    "distributed.deepspeed.reduction": ("GradientShards", "Span"),
    "distributed.splits.collectives": ("reduce_scatter",),
    "distributed.splits.shares": ("LayerShare",),
    "flow": ("RunResult", "train"),
    "launch.host": ("Launcher", "LaunchResult"),
    "model.attention.boundaries": ("Boundaries",),
    "model.authorship": ("has_third_party_code",),
    "model.dropout.keyed": ("DropoutTiles",),
    "model.experts": ("ExpertProjection", "expert_product", "expert_projections", "needed_experts"),
    "model.freezing": ("name_matches", "stays_frozen"),
    "model.seeding": ("seeded_normal", "seeded_uniform"),
    "model.skeleton": ("task_head", "trained_tower_layers", "transformer_layers"),
    "model.towers": ("in_tower",),
    "runtime.cost": ("Memory", "RankCost", "Traffic"),
    "runtime.decoding": ("generate_texts",),
    "runtime.hooks": ("MatrixProduct", "StageTransfer", "hookimpl", "hookspec"),
    "runtime.job": ("ModelFacts", "NotNeeded"),
    "runtime.plugin_manager": ("plugins_with",),
    "runtime.policy": ("Completion", "Policy"),
    "runtime.run": ("Run",),
    "support.check": ("Check",),
    "support.comparison": (
        "check_kernel",
        "check_model_change",
        "has_room_for_8b",
        "random_inputs",
    ),
    "support.errors": ("IsotrainError", "PluginError", "RunFailed", "RunStopped", "UserError"),
    "support.native": ("CannotBuild", "native_library"),
}
__all__ = sorted(chain(*_HOMES.values()), key=lambda name: (not name.isupper(), name))


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
