"""Runs a few steps of a config and of a plain PyTorch loop, and compares them."""
