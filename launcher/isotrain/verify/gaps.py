"""Measures how far the run's weights and its export are from the plain loop's."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file

from isotrain.checkpoint.reader import CheckpointReader
from isotrain.verify.comparison import ExportGap, WeightGap
from isotrain.verify.result import PlainResult


def weight_gap(reference: PlainResult, reader: CheckpointReader) -> WeightGap:
    shapes = {name: entry["shape"] for name, entry in reference.parameters.items()}
    stored = {name: entry["shape"] for name, entry in reader.parameters.items()}
    unpaired = tuple(name for name in shapes | stored if shapes.get(name) != stored.get(name))
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    squares = sum(sizes[name] * move**2 for name, move in reference.moves.items())
    moved = math.sqrt(squares / sum(sizes.values()))
    largest, worst, worst_name, norms = 0.0, -1.0, "", (0.0, 0.0)
    for name in (name for name in shapes if name not in unpaired and sizes[name]):
        ours, theirs = reader.whole(name).float(), reference.whole(name)
        difference = (ours - theirs).nan_to_num(math.inf)
        largest = max(largest, difference.abs().max().item())
        # A tensor that barely moves, such as a key's bias, is held to the model's usual move.
        share = rms(difference) / (max(reference.moves[name], moved) or math.ulp(1.0))
        if share > worst:
            worst, worst_name, norms = share, name, (ours.norm().item(), theirs.norm().item())
    return WeightGap(moved, largest, max(worst, 0.0), worst_name, norms, unpaired)


def export_gap(ours: Path, theirs: Path, moved: float) -> ExportGap:
    """The worst tensor of two model folders, where training has moved a tensor by up to `moved`."""
    run, plain = _tensors(ours), _tensors(theirs)
    worst = ExportGap(0.0, "")
    for name in run | plain:
        if name not in run or name not in plain or run[name].shape != plain[name].shape:
            return ExportGap(math.inf, name)
        a, b = run[name].double(), plain[name].double()
        # In 16 bits, two values that are all but equal may round to neighbours.
        last_bit = torch.finfo(run[name].dtype).eps if run[name].is_floating_point() else 0
        difference = ((a - b).abs() - last_bit * b.abs()).where(a != b, 0).nan_to_num(math.inf)
        if (share := rms(difference.clamp(min=0)) / (moved or math.ulp(1.0))) > worst.share:
            worst = ExportGap(share, name)
    return worst


def _tensors(folder: Path) -> dict[str, torch.Tensor]:
    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def rms(values: torch.Tensor) -> float:
    return values.double().square().mean().sqrt().item() if values.numel() else 0.0
