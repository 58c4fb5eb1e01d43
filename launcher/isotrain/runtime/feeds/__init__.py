"""Where each step's batch comes from."""
