"""Compiling, caching and running programs. Internal: use `popxl.Session`."""
