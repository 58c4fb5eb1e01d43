"""The schema, a dataclass per config section."""
