"""Putting a loop around a graph that is already built."""

from popxl import Graph
from popxl_addons import _core


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Move all ops of `graph` into a new graph, and leave a loop that runs it `repeat_count` times.

    Writes to variables add up, and streams go on from turn to turn, so raise
    `ir.num_host_transfers` to match. Results of the moved ops can no longer be used in `graph`.

    Returns:
        The new graph, or `graph` itself, unchanged, for a count of 1 or less.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"`graph` must be a Graph, such as `ir.main_graph`, not {graph!r}.")
    if repeat_count <= 1:
        return graph
    return _core.move_into_loop(graph, 0, repeat_count, "repeat_graph")
