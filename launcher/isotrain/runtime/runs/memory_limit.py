"""memory.json: what `auto` may take at most, once a run has run out of memory on a layout."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.support.files import replacing

FILE = "memory.json"


class Fit(NamedTuple):
    rows: int  # in a micro-batch
    choice: int  # among the plugins' `memory_choices`, where a higher one is leaner


def stored_limit(folder: Path, layout: Any) -> Fit | None:
    """`layout` is JSON that describes all that the limit depends on."""
    stored = _read(folder)
    return Fit(**stored["limit"]) if stored.get("layout") == layout and stored["limit"] else None


def set_fallback(folder: Path, layout: Any, smaller: Fit | None) -> None:
    """Record what to try if memory runs out.

    Rank 0 does this in advance, because the kernel's OOM killer gives a rank no warning.
    """
    content = {"layout": layout}
    for key, fit in (("limit", stored_limit(folder, layout)), ("next", smaller)):
        content[key] = fit._asdict() if fit else None
    _write(folder, content)


def clear_fallback(folder: Path) -> None:
    if stored := _read(folder):
        _write(folder, stored | {"next": None})


def lower(folder: Path) -> bool:
    """Lower the limit to what `offer` recorded. Returns False if nothing is recorded."""
    stored = _read(folder)
    if not stored.get("next"):
        # No limit has helped, so the cause lies elsewhere, and a later run should not be held back.
        (folder / FILE).unlink(missing_ok=True)
        return False
    _write(folder, stored | {"limit": stored["next"], "next": None})
    return True


def _read(folder: Path) -> dict[str, Any]:
    return json.loads((folder / FILE).read_bytes()) if (folder / FILE).is_file() else {}


def _write(folder: Path, content: dict[str, Any]) -> None:
    with replacing(folder / FILE) as path:
        path.write_text(json.dumps(content, indent=2) + "\n")
