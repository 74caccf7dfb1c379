"""The types that may stand for a graph or for its gradient, and how to see through them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Union

import popxl
from popxl import Graph, Tensor
from popxl.transforms.autodiff import GradGraphInfo

if TYPE_CHECKING:
    from popxl_addons.graph import BoundGraph, GraphWithNamedArgs

GraphLike = Union[Graph, "GraphWithNamedArgs", "BoundGraph"]
GradGraphInfoLike = Union[GradGraphInfo, "GraphWithNamedArgs"]
CalledGraphsGradInfoLike = Mapping[GraphLike, GradGraphInfoLike]
CalledGraphsGradInfo = dict[Graph, GradGraphInfo]


def _core_graph(graph: GraphLike) -> Graph:
    found = getattr(graph, "graph", graph)
    if not isinstance(found, Graph):
        raise TypeError(f"Expected a Graph, a GraphWithNamedArgs or a BoundGraph, not {graph!r}.")
    return found


def _core_info(gradient: GradGraphInfoLike) -> GradGraphInfo:
    found = getattr(gradient, "grad_graph_info", gradient)
    if not isinstance(found, GradGraphInfo):
        raise TypeError(f"Expected a gradient graph or its GradGraphInfo, not {gradient!r}.")
    return found


def _core_infos(infos: CalledGraphsGradInfoLike | None) -> CalledGraphsGradInfo:
    return {_core_graph(graph): _core_info(info) for graph, info in (infos or {}).items()}


def _differentiate(
    graph: GraphLike,
    provided: Iterable[Tensor] | None,
    required: Iterable[Tensor] | None,
    infos: CalledGraphsGradInfoLike | None,
) -> GradGraphInfo:
    """Run popxl's `autodiff` with the gradients that `graph` knows of, overlaid by `infos`."""
    known = _core_infos(getattr(graph, "called_graphs_grad_info", None)) | _core_infos(infos)
    return popxl.transforms.autodiff(_core_graph(graph), provided, required, known)
