"""What the plain loop ends with, and how far the run's weights and export are from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from isotrain.runtime.trained_weights import STATE_PREFIX
from isotrain.tools.verify.comparison import WeightGap
from isotrain.training.checkpoint.reader import CheckpointReader
from isotrain.training.checkpoint.snapshot import state_key


@dataclass(frozen=True)
class PlainResult:
    """The plain loop's final state. It acts as a `CheckpointReader`, so that it can be exported."""

    metrics: list[dict[str, Any]]
    parameters: dict[str, Any]  # the trained parameters, each with its `shape` and `initial_name`
    tensors: dict[str, torch.Tensor]  # their values and the plugins' state for them, at the end
    state_keys: list[str]
    moves: dict[str, float]  # the root mean square of each parameter's change
    on_threshold: dict[str, torch.Tensor]  # marks the weights that rounding could send either way
    saved: dict[str, Any]  # what each plugin's `save_state` returned
    stored_buffers: dict[str, torch.Tensor]

    def whole(self, name: str, key: str | None = None) -> torch.Tensor:
        return self.tensors[state_key(name, key)].clone()

    def trained(self, initial_name: str) -> torch.Tensor | None:
        names = (n for n, entry in self.parameters.items() if entry["initial_name"] == initial_name)
        return next(map(self.whole, names), None)

    def plugin_states(self) -> dict[str, Any]:
        return self.saved

    def buffers(self) -> dict[str, torch.Tensor]:
        return self.stored_buffers

    def adopt_flipped_weights(self, run: CheckpointReader) -> int:
        """Take the run's values for weights on a threshold. Returns how many of them differed."""
        flipped = 0
        shared = [STATE_PREFIX + key for key in self.state_keys if key in run.state_keys]
        for name, marks in self.on_threshold.items():
            if run.parameters.get(name, {}).get("shape") != self.parameters[name]["shape"]:
                continue
            apart = marks & ((run.whole(name) - self.whole(name)).abs() > self.moves[name] / 100)
            flipped += int(apart.sum())
            for key in (None, *shared):
                self.tensors[state_key(name, key)][apart] = run.whole(name, key)[apart]
        return flipped


def weight_gap(reference: PlainResult, reader: CheckpointReader) -> WeightGap:
    shapes = {name: entry["shape"] for name, entry in reference.parameters.items()}
    stored = {name: entry["shape"] for name, entry in reader.parameters.items()}
    unpaired = tuple(name for name in shapes | stored if shapes.get(name) != stored.get(name))
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    squares = sum(sizes[name] * move**2 for name, move in reference.moves.items())
    moved = math.sqrt(squares / sum(sizes.values()))
    largest, worst, worst_name, norms = 0.0, -1.0, "", (0.0, 0.0)
    for name in shapes:
        if name in unpaired or not sizes[name]:
            continue
        run, plain = reader.whole(name).float(), reference.whole(name)
        difference = (run - plain).nan_to_num(math.inf)
        largest = max(largest, difference.abs().max().item())
        # A tensor that barely moves, such as a key's bias, is judged by the model's mean change.
        share = rms(difference) / (max(reference.moves[name], moved) or math.ulp(1.0))
        if share > worst:
            worst, worst_name, norms = share, name, (run.norm().item(), plain.norm().item())
    return WeightGap(moved, largest, max(worst, 0.0), worst_name, norms, unpaired)


def export_gaps(run_folder: Path, plain_folder: Path, moved: float) -> dict[str, float]:
    """Each tensor's difference between two model folders, as a share of `moved`."""
    run, plain = _tensors(run_folder), _tensors(plain_folder)
    gaps = {}
    for name in run | plain:
        if name not in run or name not in plain or run[name].shape != plain[name].shape:
            return {name: math.inf}
        a, b = run[name].double(), plain[name].double()
        # In 16 bits, two values that are all but equal may round to neighbours.
        last_bit = torch.finfo(run[name].dtype).eps if run[name].is_floating_point() else 0
        difference = ((a - b).abs() - last_bit * b.abs()).where(a != b, 0).nan_to_num(math.inf)
        gaps[name] = rms(difference.clamp(min=0)) / (moved or math.ulp(1.0))
    return gaps


def _tensors(folder: Path) -> dict[str, torch.Tensor]:
    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def rms(values: torch.Tensor) -> float:
    return values.double().square().mean().sqrt().item() if values.numel() else 0.0
