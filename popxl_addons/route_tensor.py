"""Reaching a tensor from a graph further down the chain of calls."""

import popxl
from popxl import Graph, Tensor
from popxl_addons import _core


def is_subgraph(parent: Graph, subgraph: Graph) -> bool:
    """Whether `subgraph` is `parent`, or is run from it through the sites that exist now."""
    return _core.reaches(parent, subgraph)


def route_tensor_into_graph(
    tensor: Tensor, graph: Graph | None = None, modified: bool = False
) -> Tensor:
    """Return a tensor of `graph` (by default, the current one) that stands for `tensor`.

    Every graph on the way down gains an input, and every site on the way passes it, unless they
    do so already. With `modified` they pass it by reference, so that writes reach `tensor`.
    """
    if modified not in (True, False):
        raise TypeError(f"`modified` must be True or False, not {modified!r}.")
    graph = popxl.gcg() if graph is None else graph
    if not any(is_subgraph(parent, graph) for parent in _core.graphs_of(tensor)):
        raise ValueError(
            f"{tensor} is not in the graph {graph}, and is not in a known parent graph of it. Call "
            "the graph before routing into it."
        )
    return _core.pass_down(tensor, graph, bool(modified))
