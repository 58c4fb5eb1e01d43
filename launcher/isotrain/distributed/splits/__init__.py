"""Splits a model across tensor, expert and pipeline ranks."""
