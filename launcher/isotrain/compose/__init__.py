"""From a command line and its recipes to a checked Config."""
