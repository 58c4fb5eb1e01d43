"""Dropout whose masks are seeded by the example, never by the rank or the rest of the batch."""
