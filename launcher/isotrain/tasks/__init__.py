"""The built-in members of the `task` group."""
