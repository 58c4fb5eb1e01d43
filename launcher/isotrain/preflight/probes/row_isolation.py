"""Checks on a small copy of the model that batching and packing change no example's result."""

import copy
import math
from typing import Any

import numpy as np
import torch

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.data.rows import Ints, PreparedData, Row
from isotrain.model.description import ModelDescription
from isotrain.model.labels import needs_shifted_labels, shift_labels
from isotrain.model.shrink import LENGTH, shortest_length
from isotrain.preflight.probes.probe import small_copy
from isotrain.runtime.run import collator_for
from isotrain.support.comparison import relative_error

_TOLERANCE = 1e-4
_LIMIT = "_isotrain_packing_limit"  # a probe's attribute: the row length at which packing breaks


def probe_model(description: ModelDescription) -> Any:
    """The same architecture, small, in fp32 and evaluation mode; None if none can be built.

    Its attention windows and other lengths are cut to less than a trial row. If packing fails only
    with those cuts, the copy keeps the real lengths, and proves packing only for shorter rows.
    """
    short, length = _small(description, short=True), shortest_length(description.config)
    if length is None or (short and (not description.task.aligned or _packs(short))):
        return short
    real = _small(description, short=False)
    if real and short and _packs(real):
        vars(real)[_LIMIT] = length
        return real
    return short or real


def _small(description: ModelDescription, short: bool) -> Any:
    model = small_copy(description, short=short)
    if model and description.task.aligned and needs_shifted_labels(model):
        shift_labels(model)
    return model


def check_rows_stay_apart(model: Any, name: str, segmented: bool, longest: int = 0) -> list[str]:
    """Refuse a decoder in which later tokens, or one example of a row, change another example."""
    if model is None:
        unproven = (
            f"Isotrain could not build a small {name} to prove that it keeps the examples of one "
            "row apart. Set data.pack=false."
        )
        return [unproven] if segmented else []
    if not _is_causal(model):
        return [
            f"In {name}, a token sees the ones after it, so there is nothing to predict. "
            "Use a causal model (for BERT's family, model.config.is_decoder=true)."
        ]
    if segmented and not _packs(model):
        return [f"In {name}, the examples of one row would see each other. Set data.pack=false."]
    if segmented and longest >= (limit := vars(model).get(_LIMIT, float("inf"))):
        return [
            f"From {limit:,} tokens on, {name} treats a token by its place in the row, and not "
            f"in its example. Set data.seq_len={limit - 1} or less, or data.pack=false."
        ]
    return []


def keeps_examples_apart(model: Any) -> bool:
    """Whether an example gives the same logits in a packed row of any length as it does alone."""
    return model is not None and _LIMIT not in vars(model) and _packs(model)


def check_rows(model: Any, name: str, config: Config, data: PreparedData) -> list[str]:
    """Refuse a decoder that would not give each of these rows the result that it gets alone."""
    problems = check_rows_stay_apart(model, name, data.segmented, data.longest)
    if model is None:
        return problems
    long, short = (Row(ids, ids) for ids in _examples(model))
    one_row = config.train.micro_batch == 1 and not config.train.micro_tokens
    never_padded = one_row and config.task.examples_per_row == 1
    if not never_padded and _is_causal(model):
        alone = _logits(model, short)
        if not _same(_logits(model, short, long)[: len(alone)], alone):
            fix = "Set train.micro_batch=1, without train.micro_tokens."
            if config.task.examples_per_row > 1:
                fix = f"Use another model for task={config.task.name}, which batches several."
            problems.append(
                f"In {name}, a row's result depends on the length of its neighbours. {fix}"
            )
    return problems


def check_lengths(model: Any, name: str, data: PreparedData) -> list[str]:
    """Some decoders train only on rows of one length."""
    if model is None:
        return []
    ids, _ = _examples(model)
    try:
        with torch.random.fork_rng(devices=[]):
            _logits(copy.deepcopy(model).train(), Row(ids, ids))
    except ValueError as error:
        if np.ptp(data.train.lengths(np.arange(len(data.train)))):
            return [
                f"{name} does not train on rows of any length, and these rows differ. "
                f"On a trial row, transformers said: {error}"
            ]
    return []


def _is_causal(model: Any) -> bool:
    ids, ending = _examples(model)
    other = np.concatenate([ids[: -len(ending)], ending])
    return _same(*(_logits(model, Row(row, row))[: -len(ending)] for row in (ids, other)))


def _packs(model: Any) -> bool:
    long, short = _examples(model)
    examples = [long, short, long[::-1].copy()]
    ids = np.concatenate(examples)
    try:
        packed = _logits(model, Row(ids, ids, tuple(map(len, examples))))
    except Exception:
        return False  # The model takes no position ids.
    return _same(packed, torch.cat([_logits(model, Row(tokens, tokens)) for tokens in examples]))


def _examples(model: Any) -> tuple[Ints, Ints]:
    """An example that is longer than the small model's windows, and one that is shorter."""
    size = model.config.get_text_config().vocab_size
    return np.arange(3, 8 + LENGTH) % size, np.arange(40, 37 + LENGTH) % size


@torch.no_grad()
def _logits(model: Any, *rows: Row) -> torch.Tensor:
    """The logits of the first row."""
    task = Task()
    return task.logits(model, collator_for(model.config, task)(rows))[0]


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return relative_error(left, right, order=math.inf) <= _TOLERANCE
