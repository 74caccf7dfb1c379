"""Moving a graph's code between an IPU's memories. Here the code is always in place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NoReturn

from popxl._build.emit import emit_all
from popxl.context import get_current_graph
from popxl.core.builtins import CODE_LOAD

if TYPE_CHECKING:
    from popxl.graph import Graph

__all__ = ["remote_code_load"]

CODE_LOCATION = Literal["executable", "compute_buffer", "io_buffer"]


def remote_code_load(graph: Graph, destination: CODE_LOCATION) -> None:
    """Mark where an IPU would load the code of `graph`. It has no effect on values."""
    if get_current_graph() == graph:
        raise ValueError(
            "The remote_code_load op cannot load the code of the graph that it is in, "
            f"{graph._body}. Put it in the caller."
        )
    if destination != "executable":
        raise NotImplementedError(f'`destination` can only be "executable", not {destination!r}.')
    emit_all(CODE_LOAD, graph=graph.name)


def code_copy(graph: Graph, source: CODE_LOCATION, destination: CODE_LOCATION) -> NoReturn:
    """Raise NotImplementedError, as Graphcore's PopXL does."""
    raise NotImplementedError("`code_copy` is not implemented. Use `ops.remote_code_load`.")
