"""Keeps the examples of a row apart by their boundaries, with no mask over the whole row."""
