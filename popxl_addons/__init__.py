"""Modules, layers and transforms for large models in PopXL."""
