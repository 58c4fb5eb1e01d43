"""Uses a finished run in one process: generation and evaluation."""
