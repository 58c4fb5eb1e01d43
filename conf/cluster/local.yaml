# Processes on this host.
name: local
