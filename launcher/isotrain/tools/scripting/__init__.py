"""`isotrain.train` and `isotrain.open_run`, for scripts and notebooks."""
