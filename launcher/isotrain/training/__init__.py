"""What a rank does: assemble the run, then loop."""
