"""What users run on a config or a run besides training."""
