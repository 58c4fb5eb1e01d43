"""What each hook may return, so that a plugin which returns something else is named at once."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from isotrain.support.errors import PluginError


def _has(*names: str) -> Callable[[Any], bool]:
    return lambda value: all(hasattr(value, name) for name in names)


def _is(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _is_list(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "backward") and value.numel() == 1


def _is_denominator(value: Any) -> bool:
    return hasattr(value, "__float__") and 0 <= float(value) < math.inf


_MODEL = _has("named_parameters", "forward"), "a torch.nn.Module"
_DICT = _is(Mapping), "a dict"
_MESSAGES = _is(Iterable), "a list of messages"
# For each hook: a test of its result, and the words for what passes that test.
_RESULTS = {
    "complete_config": _DICT,
    "check_config": _MESSAGES,
    "stand_down": (lambda value: isinstance(value, str) or not value, "a reason as text"),
    "check_model": _MESSAGES,
    "memory_choices": (_is_list(_is(Mapping)), "a list of dicts"),
    "data_shapes": (_is_list(_has("columns", "encode")), "a list of Shapes"),
    "transform_model": _MODEL,
    "build_optimizer": (_has("param_groups", "step"), "a torch.optim.Optimizer"),
    "matrix_product": (callable, "a function"),
    "stage_transfer": (_has("pack", "unpack"), "a StageTransfer"),
    "split_batch": (_has("__len__", "__getitem__"), "a list of positions"),
    "transform_batch": (_has("inputs", "labels", "targets"), "a MicroBatch"),
    "wrap_step": (_is(AbstractContextManager), "a context manager"),
    "wrap_sampling": (_is(AbstractContextManager), "a context manager"),
    "grad_norm_limit": (_is(int | float), "a number"),
    "initial_model": (_is(AbstractContextManager), "a context manager"),
    "compute_loss": (_is_scalar, "the summed loss as a tensor of one element"),
    "loss_denominator": (_is_denominator, "a finite number that is not negative"),
    "save_state": _DICT,
    "report": _DICT,
    "export_model": _MODEL,
}


def check_result(plugin: str, hook: str, result: Any) -> None:
    if result is not None and hook in _RESULTS:
        fits, wanted = _RESULTS[hook]
        if not fits(result):
            shape = getattr(result, "shape", None)
            found = f"an array of the shape {list(shape)}" if shape else f"{result!r:.60}"
            raise broken_contract(plugin, hook, f"it must return {wanted}, and returned {found}")


def broken_contract(plugin: str, hook: str, fault: str) -> PluginError:
    return PluginError(f"Plugin {plugin} breaks the contract of {hook}: {fault}.", plugin=plugin)
