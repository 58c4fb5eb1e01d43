"""The engines that run on DeepSpeed, and the patches that they need in it."""

import logging
import sys
from contextlib import redirect_stdout
from importlib import import_module


def _import_deepspeed() -> None:
    """Hide MLflow meanwhile: DeepSpeed's unused autotuner would take two seconds to import it."""
    hidden = "mlflow" not in sys.modules
    if hidden:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        with redirect_stdout(sys.stderr):  # Its logger would keep stdout, which is for results.
            import_module("deepspeed")
    finally:
        if hidden:
            del sys.modules["mlflow"]


logging.getLogger("DeepSpeed").addFilter(lambda line: "accelerator to CPU" not in line.getMessage())
_import_deepspeed()
