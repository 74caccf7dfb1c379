"""Compiling for a CPU."""
