"""What each plugin saved, from the figures that its report sets beside a baseline."""

from typing import Any

from isotrain.support.quantities import format_size
from isotrain.support.tables import format_table


def savings_table(summary: dict[str, Any]) -> str:
    """Empty if no plugin measured a difference."""
    rows = [
        [name, key.replace("_", " "), _shown(key, report[key]), _shown(key, without), saved]
        for name, report in summary.get("plugins", {}).items()
        if isinstance(baseline := report.get("baseline"), dict)
        for key, without in baseline.items()
        if (saved := _saved(report.get(key), without))
    ]
    heading = ["plugin", "what", "with it", "without", "saved"]
    return "\n".join(format_table([heading, *rows], left={0, 1})) if rows else ""


def _saved(measured: Any, without: Any) -> str | None:
    numbers = isinstance(measured, int | float) and isinstance(without, int | float)
    return f"{1 - measured / without:.0%}" if numbers and without and measured != without else None


def _shown(key: str, value: float) -> str:
    if "bytes" in key:
        return format_size(int(value))
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
