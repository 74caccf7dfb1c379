"""Splitting up the sums of gradient terms."""

from popxl.graph import Graph


def decompose_sum(graph: Graph) -> Graph:
    """Return `graph`, whose sums of gradient terms are chains of additions.

    There is nothing to change, since `autodiff` adds each term as soon as it has been computed.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"`decompose_sum` takes a Graph, such as `info.graph`, not {graph!r}.")
    return graph
