"""The only door to DeepSpeed."""

import sys
from importlib import import_module


def _import_deepspeed() -> None:
    """Its autotuner, which we never run, imports MLflow if it can. That takes two seconds."""
    hidden = "mlflow" not in sys.modules
    if hidden:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        import_module("deepspeed")
    finally:
        if hidden:
            del sys.modules["mlflow"]


_import_deepspeed()
