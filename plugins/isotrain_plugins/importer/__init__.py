"""`isotrain import`. The translation is in `tables/`, and code handles what a table cannot."""
