"""Turns users' files into memory-mapped rows of tokens."""
