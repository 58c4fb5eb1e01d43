"""The only door to DeepSpeed."""

import logging
import sys
from contextlib import redirect_stdout
from importlib import import_module


def _import_deepspeed() -> None:
    """Its autotuner, which we never run, imports MLflow if it can. That takes two seconds."""
    hidden = "mlflow" not in sys.modules
    if hidden:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        with redirect_stdout(sys.stderr):  # its logger keeps the stream, and ours is for results
            import_module("deepspeed")
    finally:
        if hidden:
            del sys.modules["mlflow"]


logging.getLogger("DeepSpeed").addFilter(lambda line: "accelerator to CPU" not in line.getMessage())
_import_deepspeed()
