"""Splits a model across tensor and pipeline ranks."""
