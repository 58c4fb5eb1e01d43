"""The ways to compute an int8 product, behind the interface in `base`."""
