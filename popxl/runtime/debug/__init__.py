"""Watching tensors and profiling, both by rehearsing a run on a copy of the state."""
