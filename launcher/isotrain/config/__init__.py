"""Declares, reads and checks a run's config. Nothing here imports torch."""
