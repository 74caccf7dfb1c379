"""The steps behind the public functions that add nodes, variables and graphs to an Ir."""
