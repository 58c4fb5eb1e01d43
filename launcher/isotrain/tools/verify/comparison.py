"""The figures of the two sides, the run and the plain loop: whether they agree, and a table."""

import math
from dataclasses import dataclass
from typing import Any

from isotrain.support.quantities import counted, first_of
from isotrain.support.tables import format_table


@dataclass(frozen=True)
class Tolerances:
    name: str
    loss: float  # absolute up to a loss of 10, and in proportion above
    norm: float  # relative
    weight: float  # absolute
    update: float  # a tensor's difference, as a share of how far it moved


FP32 = Tolerances("fp32", loss=1e-4, norm=1e-3, weight=5e-4, update=1e-2)
# A rounding error in a gradient may quantise a moment to the next code, a few percent away.
ADAM_8BIT = Tolerances("8-bit Adam", loss=1e-4, norm=1e-3, weight=math.inf, update=1e-2)
# Rounding flips the sign of Adam's step for single weights, so there is no bound per weight.
ROUNDED = Tolerances("rounded", loss=2e-2, norm=5e-2, weight=math.inf, update=0.5)


@dataclass(frozen=True)
class WeightGap:
    """The trained weights after the last step."""

    moved: float  # root mean square of the plain loop's change
    largest: float  # difference of one weight
    share: float  # the worst tensor's difference, as a share of its change
    worst: str  # that tensor
    norms: tuple[float, float]  # its norm on each side
    unpaired: tuple[str, ...]  # trained on one side only, or of two shapes


@dataclass(frozen=True)
class _Line:
    what: str
    engine: float
    plain: float
    difference: float
    limit: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.limit  # false for NaN


@dataclass(frozen=True)
class Comparison:
    engine: list[dict[str, Any]]  # each step's metrics
    plain: list[dict[str, Any]]
    weights: WeightGap
    tolerances: Tolerances
    export: dict[str, float] | None = None  # each tensor's gap, measured once all else agrees
    flipped: int = 0  # weights that rounding sent the other way at a threshold of the optimizer's

    @property
    def problems(self) -> list[str]:
        """Empty if the two sides agree."""
        found = []
        if differing := [line.what for line in self._lines() if not line.agrees]:
            found.append(f"The two sides first differ in: {differing[0]}.")
        if len(self.engine) != len(self.plain):
            found.append(f"It ran {len(self.engine)} steps, and the plain loop {len(self.plain)}.")
        if unpaired := self.weights.unpaired:
            found.append(f"The two sides do not train the same parameters: {first_of(unpaired)}.")
        if not any(record.get("grad_norm") for record in self.plain) or not self.weights.moved:
            found.append("The plain loop had no gradient or moved no weight, so nothing is proved.")
        return found

    def table(self) -> str:
        rows = [["", "Isotrain", "plain loop", "difference", "limit", ""]]
        for line in self._lines():
            if line.agrees and line.what.endswith("tokens"):
                continue
            sides = ["" if math.isinf(x) else f"{x:.6f}" for x in (line.engine, line.plain)]
            limit = "" if math.isinf(line.limit) else f"{line.limit:.0e}"
            mark = "" if line.agrees else "MISMATCH"
            rows.append([line.what, *sides, f"{line.difference:.1e}", limit, mark])
        lines = format_table(rows, left={0, 5})
        lines.append(
            f"The worst tensor is {self.weights.worst}: its norms are shown, and its difference "
            f"as a share of its change.\nThe weights moved by {self.weights.moved:.1e} (root mean "
            "square). Gradient norms' differences are relative."
        )
        if self.flipped:
            lines.append(
                f"Left out: {counted(self.flipped, 'weight')} whose step this optimizer flips on a "
                "rounding error in the gradient."
            )
        return "\n".join(lines)

    def _lines(self) -> list[_Line]:
        limits, gap = self.tolerances, self.weights
        lines = []
        for engine, plain in zip(self.engine, self.plain, strict=False):
            named_sets = (key for key in plain if key.startswith("eval_loss/"))
            for key in ("tokens", "loss", "grad_norm", "eval_loss", *named_sets):
                if key not in plain:
                    continue
                a = math.nan if engine.get(key) is None else engine[key]
                b = math.nan if plain[key] is None else plain[key]
                difference, limit = abs(a - b), limits.loss * max(1.0, abs(b) / 10)
                if key == "grad_norm":
                    difference, limit = difference / (abs(b) or 1.0), limits.norm
                elif key == "tokens":
                    limit = 0
                lines.append(_Line(f"step {plain['step']} {key}", a, b, difference, limit))
        lines.append(_Line("weights, worst tensor", *gap.norms, gap.share, limits.update))
        lines.append(
            _Line("weights, worst element", math.inf, math.inf, gap.largest, limits.weight)
        )
        if self.export:
            worst, share = max(self.export.items(), key=lambda item: item[1])
            what = "model/" if share <= limits.update else f"model/, {worst}"
            lines.append(_Line(what, math.inf, math.inf, share, limits.update))
        return lines
