"""Reads run folders, and shows how they differ. It imports no torch."""
