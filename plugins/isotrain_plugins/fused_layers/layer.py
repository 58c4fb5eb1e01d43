"""Replaces a layer's forward method, and falls back to it for a pass that cannot be fused."""

import inspect
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import Boundaries
from isotrain_plugins.fused_layers.halves import AttentionHalf, MlpHalf, run_half
from isotrain_plugins.fused_layers.kernels import Kernels, Positions
from isotrain_plugins.fused_layers.parts import Unfusable, read_layer

_UNDERSTOOD = {"attention_mask", "position_embeddings", "position_ids"}
_SHARED_PROMPT = "rows share a prompt"  # That saves more than fusing does, so it gets no note.
_EARLIEST = "isotrain_earliest"


class Fuser:
    def __init__(self, kernels: Kernels, note: Callable[[str], None]) -> None:
        self._kernels, self._note = kernels, note
        self.fused_passes = 0
        self.stock_passes: Counter[str] = Counter()  # by reason
        self.latest: Any = None  # the layer of the latest fused pass

    def fuse(self, layer: nn.Module) -> None:
        if "forward" in vars(layer):
            self._note("plugins.fused_layers leaves a layer whose forward method was replaced.")
            return
        stock = type(layer).forward

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            try:
                output = self.forward(layer, *args, **kwargs)
            except Unfusable as reason:
                self._count_stock(str(reason))
            else:
                self.fused_passes, self.latest = self.fused_passes + 1, layer
                return output
            return stock(layer, *args, **kwargs)

        # Other code finds a layer's arguments by inspecting this signature.
        forward.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
        # As a bound method, it follows a deep copy of the model to the copy's weights.
        layer.forward = MethodType(forward, layer)

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Raises `Unfusable` before it computes anything."""
        others = [k for k, v in kwargs.items() if k not in _UNDERSTOOD and _is_set(k, v)]
        if others or len(args) != 1 or not kwargs.get("position_embeddings"):
            raise Unfusable(f"a layer is given {', '.join(others) or 'unusual arguments'}")
        (hidden,), attention = args, layer.self_attn
        first, second = read_layer(layer, self._kernels)
        on_cpu = hidden.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        fits = hidden.dim() == 3 and hidden.shape[2] == len(first.weights["norm.weight"])
        if not (on_cpu and fits and hidden.dtype == torch.float32 and hidden.numel()):
            raise Unfusable("a layer's input is not a batch in fp32 on the CPU")
        rows, length, _ = hidden.shape
        cos, sin = _angles(kwargs["position_embeddings"], rows, length, attention.head_dim)
        earliest = self._earliest(kwargs.get("attention_mask"), rows, length)
        half = AttentionHalf(Positions(cos, sin, earliest), float(attention.scaling))
        middle = run_half(half, first, hidden.flatten(0, 1).contiguous())
        return run_half(MlpHalf(), second, middle).view_as(hidden)

    def _earliest(self, mask: Any, rows: int, length: int) -> Tensor:
        if mask is None:
            starts = torch.arange(0, rows * length, length, dtype=torch.int32)
            return starts[:, None].expand(rows, length).flatten().contiguous()
        if isinstance(mask, Boundaries) and mask.prefixes:
            raise Unfusable(_SHARED_PROMPT)
        if isinstance(mask, Boundaries) and mask.shape == (rows, length):
            return mask.earliest
        shapes = [(1, 1, length, length), (rows, 1, length, length)]
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape in shapes):
            raise Unfusable("the attention mask is not a boolean square for each row")
        if _EARLIEST not in vars(mask):  # every layer gets the same mask
            vars(mask)[_EARLIEST] = self._kernels.earliest(mask.expand(shapes[1]))
        earliest = vars(mask)[_EARLIEST]
        if earliest is None or len(earliest) != rows * length:
            raise Unfusable("the attention mask has gaps, or shows later tokens")
        return earliest

    def _count_stock(self, reason: str) -> None:
        is_news = reason != _SHARED_PROMPT and reason not in self.stock_passes
        if torch.is_grad_enabled() and is_news:
            self._note(f"plugins.fused_layers leaves passes to the model's own code: {reason}.")
        self.stock_passes[reason] += 1


def _is_set(name: str, value: Any) -> bool:
    return value is not None and (value is not False or name == "is_causal")


def _angles(embeddings: Any, rows: int, length: int, width: int) -> list[Tensor]:
    shapes = [(1, length, width), (rows, length, width)]
    cos, sin = embeddings
    usable = all(table.dtype == torch.float32 and not table.requires_grad for table in embeddings)
    if not (usable and cos.shape == sin.shape and cos.shape in shapes and width % 2 == 0):
        raise Unfusable("the rotary embedding is trained, or does not cover a head")
    return [table.flatten(0, 1).contiguous() for table in embeddings]
