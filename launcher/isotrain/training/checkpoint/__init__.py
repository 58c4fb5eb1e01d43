"""Checkpoints keyed by parameter name, which any layout can resume."""
