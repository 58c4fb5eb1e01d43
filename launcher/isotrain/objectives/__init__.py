"""Tasks and their losses, with the frozen models that they learn from."""
