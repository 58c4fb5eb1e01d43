"""Reads a pretrained model's files one tensor at a time, under the model's own names."""

import copy
import json
import math
import pickle
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from isotrain.model.parameter_shard import Cut
from isotrain.model.quantised import in_float
from isotrain.model.stored_tensor import StoredTensor
from isotrain.support.errors import UserError

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class PretrainedWeights:
    tensors: dict[str, StoredTensor]  # by the model's names
    unused: list[str]  # stored tensors for which the model has no place


def open_weights(files: list[Path], skeleton: Any, quantisation: Any = None) -> PretrainedWeights:
    """The stored tensors, renamed and merged by transformers' own rules for this model."""
    stored = {key: tensor for path in files for key, tensor in _open(path).items()}
    if quantisation:
        stored = in_float(stored, quantisation, skeleton)
    rules = get_model_conversion_mapping(skeleton)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    sources: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def convert(rule: Any, target: str, name: str) -> torch.Tensor:
        rule = copy.deepcopy(rule)
        for key, pattern in sources[target]:
            rule.add_tensor(target, key, pattern, stored[key].read)
        value = rule.convert(target, model=skeleton, config=skeleton.config)[name]
        return value[0] if isinstance(value, list) else value

    renamed, converted, unused = {}, {}, []
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if target not in state and key in state:
            target, pattern = key, None
        if target not in state:
            unused.append(key)
        elif pattern is None:
            renamed[target] = stored[key]
        else:
            rule = by_pattern[pattern]
            sources[target].append((key, pattern))
            for other in rule.target_patterns:
                name = target.replace(rule.target_patterns[0], other)
                converted[name] = StoredTensor(partial(convert, rule, target, name))
    return PretrainedWeights(converted | renamed, unused)


def _open(path: Path) -> dict[str, StoredTensor]:
    try:
        if path.suffix != ".bin":
            return _open_safetensors(path)
        mapped = zipfile.is_zipfile(path)  # torch's older format can only be read whole
        tensors = torch.load(path, "cpu", weights_only=True, mmap=mapped)
        return {
            key: StoredTensor(value.clone, tuple(value.shape)) for key, value in tensors.items()
        }
    except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        if "not in the zipfile format" in str(error):
            raise UserError(
                f"{path} is damaged, or in the format from before torch 1.6, which torch "
                f"{torch.__version__} will not read safely. Convert it to safetensors."
            ) from error
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    # Mapping the file instead would leave all of it in every rank's resident memory.
    file = safe_open(path, framework="pt", backend="pread")
    with path.open("rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        data = raw.tell()
    tensors = {}
    for key in file.keys():  # noqa: SIM118 (it is no dict)
        shape, dtype = tuple(header[key]["shape"]), _FLOATS.get(header[key]["dtype"])
        start = data + header[key]["data_offsets"][0]
        rows = partial(_read_rows, path, start, shape, dtype) if dtype else None
        coded = header[key]["dtype"].startswith(("F8", "U8", "I8"))
        tensors[key] = StoredTensor(partial(file.get_tensor, key), shape, rows, coded)
    return tensors


def _read_rows(
    path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype, cut: Cut
) -> torch.Tensor:
    """Unless it maps the file, safetensors reads a whole tensor for any slice of it."""
    row, count = math.prod(shape[1:]) * dtype.itemsize, cut.stop - cut.start
    stored = np.fromfile(path, np.uint8, count * row, offset=start + cut.start * row)
    return torch.from_numpy(stored).view(dtype).view(count, *shape[1:])
