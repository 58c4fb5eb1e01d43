"""The built-in plugins, which use only the public isotrain API."""
