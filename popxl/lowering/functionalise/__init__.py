"""From graphs that write to storage to pure functions."""
