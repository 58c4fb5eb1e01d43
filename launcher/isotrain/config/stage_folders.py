"""The folder that holds a recipe's stages, whose configs name each other's models."""

import re
from pathlib import Path

STAGES = "stages.json"
REPLACED = "replaced"  # the folder of the runs that an edit has outdated

_STAGE_MODEL = re.compile(rf"(?:.*?/)??((?:{REPLACED}/)?[\w-]+/model)")


def beside_stage(text: str, stage: Path) -> str:
    """Finds another stage's model after a move, or from another working directory.

    `text` is a value of this stage's config, and any other value is returned as it is.
    """
    match = _STAGE_MODEL.fullmatch(text)
    if not match or Path(text).exists():
        return text
    root = stage.resolve().parent
    if root.name == REPLACED:
        root = root.parent
    model = root / match[1]
    return str(model) if (root / STAGES).is_file() and model.is_dir() else text
