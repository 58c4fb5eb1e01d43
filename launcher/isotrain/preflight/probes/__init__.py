"""Tries the machine, and a small copy of the model, before anything relies on them."""
