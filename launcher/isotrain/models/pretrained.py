"""Reads a pretrained model's files one tensor at a time, under the model's own names."""

import copy
import json
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable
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

from isotrain.errors import UserError
from isotrain.models.local import Cut

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def _read_rows(
    path: Path, start: int, shape: tuple[int, ...], dtype: torch.dtype, cut: Cut
) -> torch.Tensor:
    """Unless it maps the file, safetensors reads a whole tensor for any slice of it."""
    row, count = math.prod(shape[1:]) * dtype.itemsize, cut.stop - cut.start
    stored = np.fromfile(path, np.uint8, count * row, offset=start + cut.start * row)
    return torch.from_numpy(stored).view(dtype).view(count, *shape[1:])


class PretrainedWeights:
    """Stored tensors, renamed and merged by transformers' own rules for this model."""

    def __init__(self, files: list[Path], skeleton: Any) -> None:
        self._skeleton = skeleton
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        self._rows: dict[str, Callable[[Cut], torch.Tensor]] = {}
        for path in files:
            try:
                self._open(path)
            except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                if "not in the zipfile format" in str(error):
                    raise UserError(
                        f"{path} is damaged, or in the format from before torch 1.6, which torch "
                        f"{torch.__version__} will not read safely. Convert it to safetensors."
                    ) from error
                raise UserError(
                    f"{path} is damaged ({error}). Copy or download it again."
                ) from error
        self._keys: dict[str, str] = {}
        self._conversions: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}
        self.unused: list[str] = []  # stored tensors for which the model has no place
        self._match_names()

    def __contains__(self, name: str) -> bool:
        return name in self._keys or name in self._conversions

    def shape(self, name: str) -> tuple[int, ...] | None:
        """A stored tensor's shape, or None if only converting it would tell."""
        return self._stored_shapes[self._keys[name]] if name in self._keys else None

    def read_part(self, name: str, cut: Cut | None) -> torch.Tensor:
        if cut and cut.dim == 0 and (rows := self._rows.get(self._keys.get(name, ""))):
            return rows(cut)
        return cut.of(self.read(name)) if cut else self.read(name)

    def read(self, name: str) -> torch.Tensor:
        if name in self._keys:
            return self._readers[self._keys[name]]()
        rule, first_target, sources = self._conversions[name]
        rule = copy.deepcopy(rule)
        for key, pattern in sources:
            rule.add_tensor(first_target, key, pattern, self._readers[key])
        value = rule.convert(first_target, model=self._skeleton, config=self._skeleton.config)[name]
        return value[0] if isinstance(value, list) else value

    def _open(self, path: Path) -> None:
        if path.suffix == ".bin":
            mapped = zipfile.is_zipfile(path)  # torch's older format can only be read whole
            for key, tensor in torch.load(path, "cpu", weights_only=True, mmap=mapped).items():
                self._readers[key], self._stored_shapes[key] = tensor.clone, tuple(tensor.shape)
            return
        # Mapping the file instead would leave all of it in every rank's resident memory.
        file = safe_open(path, framework="pt", backend="pread")
        with path.open("rb") as raw:
            header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            data = raw.tell()
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            self._readers[key] = partial(file.get_tensor, key)
            self._stored_shapes[key] = shape = tuple(header[key]["shape"])
            if dtype := _FLOATS.get(header[key]["dtype"]):
                start = data + header[key]["data_offsets"][0]
                self._rows[key] = partial(_read_rows, path, start, shape, dtype)

    def _match_names(self) -> None:
        rules = get_model_conversion_mapping(self._skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        state, prefix = self._skeleton.state_dict(), self._skeleton.base_model_prefix
        sources = defaultdict(list)
        for key in sorted(self._readers, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if target not in state and key in state:
                target, pattern = key, None
            if target not in state:
                self.unused.append(key)
                continue
            if pattern is None:
                self._keys[target] = key
                continue
            rule = by_pattern[pattern]
            sources[target].append((key, pattern))
            for other in rule.target_patterns:
                name = target.replace(rule.target_patterns[0], other)
                self._conversions[name] = (rule, target, sources[target])
