"""Reads files into records and text, however they were saved."""
