"""Memory hints for an IPU's matmuls and convolutions. They have no effect here."""

from collections.abc import Sequence

from popxl import Graph, Ir


def set_available_memory_proportion_by_ipu(ir: Ir, proportions: Sequence[float]) -> None:
    """Do nothing: XLA plans its own temporary memory."""


def set_graph_available_memory_proportion_by_ipu(
    graph: Graph, proportions: Sequence[float]
) -> None:
    """Do nothing: XLA plans its own temporary memory."""
