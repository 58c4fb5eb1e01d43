"""Dropout whose masks follow from the example, and never from the rank or the neighbours."""
