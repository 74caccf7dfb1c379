"""Graph-to-graph transforms."""
