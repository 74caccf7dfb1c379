"""The IR as text and as Graphviz files."""
