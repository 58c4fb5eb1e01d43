"""Turns a checkpoint into a plain Hugging Face model folder."""
