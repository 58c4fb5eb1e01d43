"""Where things that are slow to make are kept between runs."""

import os
from pathlib import Path


def user_cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isotrain"
    return Path(os.environ.get("ISOTRAIN_CACHE") or default).expanduser().absolute()
