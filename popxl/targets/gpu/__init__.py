"""Compiling for a GPU."""
