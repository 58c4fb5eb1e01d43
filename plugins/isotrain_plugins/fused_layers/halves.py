"""A layer's two halves, attention and the MLP, each as one node of the autograd graph.

What is cheap to compute again is not kept: normalised inputs, rotated queries and keys, and the
gated activation.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from isotrain_plugins.fused_layers.kernels import Attention, Positions
from isotrain_plugins.fused_layers.tape import Parts, Tape


class Half(Protocol):
    def forward(self, tape: Tape, x: Tensor) -> Tensor: ...

    def backward(self, tape: Tape, x: Tensor, gradient: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class AttentionHalf:
    positions: Positions
    scale: float

    def forward(self, tape: Tape, x: Tensor) -> Tensor:
        normed, width = tape.norm("norm", x), self.positions.cos.shape[1]
        for name in "qkv":
            tape[name] = tape.project(f"{name}_proj", normed).view(len(x), -1, width)
        attention = tape.kernels.attend(*self._inputs(tape), self.positions, self.scale)
        tape["attended"], tape["log_sums"] = attention.outputs, attention.log_sums
        return tape.project("o_proj", attention.outputs.flatten(1), onto=x)

    def backward(self, tape: Tape, x: Tensor, gradient: Tensor) -> Tensor:
        attended = tape["attended"]
        attention = Attention(*self._inputs(tape), *self.positions, attended, tape["log_sums"])
        grad_attended = tape.project_backward("o_proj", gradient, attended.flatten(1))
        grad_heads = tape.kernels.attend_backward(grad_attended, attention, self.scale)
        normed, grad_normed = tape.norm("norm", x), None
        for name, part in zip("qkv", grad_heads, strict=True):
            if tape.has(f"{name}_norm"):
                tape.norm_backward(f"{name}_norm", part, tape[name])
            grad_normed = tape.project_backward(
                f"{name}_proj", part.flatten(1), normed, grad_normed
            )
        assert grad_normed is not None
        return tape.norm_backward("norm", grad_normed, x, residual=gradient)

    def _inputs(self, tape: Tape) -> tuple[Tensor, Tensor, Tensor]:
        if tape.has("q_norm"):
            return tape.norm("q_norm", tape["q"]), tape.norm("k_norm", tape["k"]), tape["v"]
        return tape["q"], tape["k"], tape["v"]


class MlpHalf:
    def forward(self, tape: Tape, x: Tensor) -> Tensor:
        normed = tape.norm("norm", x)
        for name in ("gate", "up"):
            tape[name] = tape.project(f"{name}_proj", normed)
        return tape.project("down_proj", tape.kernels.swiglu(tape["gate"], tape["up"]), onto=x)

    def backward(self, tape: Tape, x: Tensor, gradient: Tensor) -> Tensor:
        grad_gate, grad_up = tape["gate"], tape["up"]
        # The kernel overwrites both, and with `retain_graph` a later pass reads them again.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            grad_gate, grad_up = grad_gate.clone(), grad_up.clone()
        activation, grad_adapter = tape.input_gradient("down_proj", gradient)
        tape.kernels.swiglu_backward(activation, grad_gate, grad_up)
        tape.weight_gradients("down_proj", gradient, activation, grad_adapter)
        del activation
        normed = tape.norm("norm", x)
        grad_normed = tape.project_backward("up_proj", grad_up, normed)
        tape.project_backward("gate_proj", grad_gate, normed, grad_normed)
        return tape.norm_backward("norm", grad_normed, x, residual=gradient)


def run_half(half: Half, parts: Parts, x: Tensor) -> Tensor:
    return _Node.apply(half, parts, x, *parts.weights.values())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, half: Half, parts: Parts, x: Tensor, *weights: Tensor) -> Tensor:
        tape = Tape(parts, dict(parts.weights))
        output = half.forward(tape, x)
        ctx.half, ctx.parts, ctx.names = half, parts, list(tape.tensors)
        ctx.save_for_backward(x, *tape.tensors.values())
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        names, needed = ctx.parts.weights, ctx.needs_input_grad[3:]
        trained = {name for name, needs in zip(names, needed, strict=True) if needs}
        tape = Tape(ctx.parts, dict(zip(ctx.names, saved, strict=True)), trained)
        grad_x = ctx.half.backward(tape, x, gradient.contiguous())
        return None, None, grad_x, *map(tape.gradients.get, names)
