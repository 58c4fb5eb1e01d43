"""Runs a command with the soft CUDA devices: python tests/soft_cuda COMMAND..."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import soft_cuda

if reason := soft_cuda.obstacle():
    sys.exit(reason)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | soft_cuda.environment())
