"""`isotrain doctor`: whether this machine can train, and which fast paths work on it."""
