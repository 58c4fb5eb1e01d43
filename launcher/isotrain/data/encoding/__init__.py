"""Turns records and text into labelled tokens."""
