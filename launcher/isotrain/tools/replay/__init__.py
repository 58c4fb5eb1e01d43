"""`isotrain replay`."""
