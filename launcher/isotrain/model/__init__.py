"""Builds unmodified Hugging Face models, one weight at a time."""
