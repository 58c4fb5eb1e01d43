"""Starts, watches and stops the ranks. Nothing here imports torch at module level."""
