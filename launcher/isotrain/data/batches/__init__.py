"""Decides which rows each step and rank gets, and collates them."""
