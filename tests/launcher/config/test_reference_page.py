import runpy
from pathlib import Path

from isotrain.config.keys import core_keys
from isotrain.config.validate import is_section
from isotrain.runtime.hook_checks import CORE_HOOKS

DOCS = Path(__file__).parents[3] / "docs"


def test_the_reference_is_current():
    page = runpy.run_path(DOCS / "make_reference.py")["render"]()
    assert (DOCS / "reference.md").read_text(encoding="utf-8") == page, (
        "run: python docs/make_reference.py"
    )
    keys = [key for key, kind in core_keys().items() if not is_section(kind) and key != "plugins"]
    assert [key for key in keys if f"`{key}`" not in page and not key.endswith(".name")] == []
    assert [hook for hook in CORE_HOOKS if f"### {hook}\n" not in page] == []
