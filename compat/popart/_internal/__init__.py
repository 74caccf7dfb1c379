"""PopART's bindings to its C++ core, which this implementation does not have."""
