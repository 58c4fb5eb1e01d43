"""`isotrain import`. The translation is in `tables/`, and code does only what takes arithmetic."""
