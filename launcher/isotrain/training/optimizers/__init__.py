"""The built-in optimizers and schedules. Loading a member imports no torch."""
