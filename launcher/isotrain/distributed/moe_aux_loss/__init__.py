"""A mixture's auxiliary loss, taken for each example on any split."""
