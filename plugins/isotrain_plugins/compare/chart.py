"""Curves as inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 22, 12, 42
_MOST_POINTS = 500
_MOST_DOTS = 16
# The first seven are Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#888888",
    "#8c5ad6",
    "#a0622d",
    "#9aa800",
)
_DASHES = ("none", "7 4", "2 3", "10 3 2 3")


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def stroke(number: int) -> str:
    """SVG attributes for a run's line. Dashes vary too, so curves that coincide both show."""
    return f'stroke="{colour(number)}" stroke-dasharray="{_DASHES[number % len(_DASHES)]}"'


def thinned(points: Points) -> Points:
    """The means of neighbouring points, so that a long run gives a small page."""
    width = math.ceil(len(points) / _MOST_POINTS) or 1
    groups = (points[start : start + width] for start in range(0, len(points), width))
    return [(sum(x for x, _ in g) / len(g), sum(y / len(g) for _, y in g)) for g in groups]


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """A few round, evenly spaced numbers that enclose the range."""
    if high - low <= 1e-9 * max(1.0, abs(high)):
        margin = 1.0 if whole else (abs(high) / 10 or 1.0)
        low, high = low - margin, high + margin
    rough = (high - low) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n >= rough)
    if whole:
        gap = max(gap, 1.0)
    return [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def rate_chart(title: str, curves: Sequence[tuple[str, Points]]) -> str:
    """Learning rates start and end near 0, so only their peaks decide on a logarithmic axis."""
    peaks = [max((rate for _, rate in points), default=0) for _, points in curves]
    lowest = min(filter(None, peaks), default=0)
    if max(peaks) <= 20 * lowest:
        return chart(title, curves, logarithmic=False)
    shown = [(name, [p for p in points if p[1] >= lowest / 10]) for name, points in curves]
    return chart(title, shown, logarithmic=True)


def chart(title: str, curves: Sequence[tuple[str, Points]], logarithmic: bool | None = None) -> str:
    """A curve for each run, in the order of their colours. At least one needs points."""
    curves = [(name, thinned(points)) for name, points in curves]
    steps, values = zip(*(point for _, points in curves for point in points), strict=True)
    if logarithmic is None:  # One run that blew up must not flatten all the others.
        logarithmic = min(values) > 0 and max(values) > 100 * min(values)
    scaled: Callable[[float], float] = math.log10 if logarithmic else float
    x_ticks = ticks(0, max(steps), whole=True)
    y_ticks = ticks(scaled(min(values)), scaled(max(values)), whole=logarithmic)

    def x_of(step: float) -> float:
        return _LEFT + (step - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_WIDTH - _LEFT - _RIGHT)

    def y_of(height: float) -> float:
        share = (y_ticks[-1] - height) / (y_ticks[-1] - y_ticks[0])
        return _TOP + share * (_HEIGHT - _TOP - _BOTTOM)

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">']
    for tick in y_ticks:
        label = f"1e{tick:.0f}" if logarithmic else f"{tick:.6g}"
        y = y_of(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    labels = [(x_of(tick), _HEIGHT - _BOTTOM + 18, f"{tick:,.0f}") for tick in x_ticks]
    for x, y, label in [*labels, ((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "step")]:
        parts.append(f'<text x="{x:.1f}" y="{y}" text-anchor="middle">{label}</text>')
    for number, (name, points) in enumerate(curves):
        places = [f"{x_of(step):.1f} {y_of(scaled(value)):.1f}" for step, value in points]
        if places:
            dotted = places if len(places) <= _MOST_DOTS else []
            dots = "".join(f"M{place}h0.01" for place in dotted)
            parts.append(
                f'<g class="curve" {stroke(number)}><title>{escape(name)}</title>'
                f'<path d="M{"L".join(places)}"/><path class="dots" d="{dots}"/></g>'
            )
    return "".join([*parts, "</svg>"])
