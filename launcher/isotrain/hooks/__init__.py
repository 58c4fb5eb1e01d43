"""The plugin hooks, and the manager that calls them."""
