"""The ambient state that graphs are built in.

Each thread has its own, so threads can build an Ir each. A thread that never enters a graph is
taken to be a helper: while just one other thread is inside a graph, it adds to that one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from popxl._base.version import PACKAGE_FOLDER
from popxl.core.ir import Body, IpuTag, Node, Origin, Program, SequenceTail

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir

# A node's source line is the innermost one outside these folders. Libraries of layers add theirs.
_LIBRARY_FOLDERS = [PACKAGE_FOLDER]


class Context:
    """The current graph, name scope, IPU, tile set and ordering mode."""

    def __init__(self) -> None:
        self._graphs: list[Graph] = []
        self._scopes: list[str] = []
        self._prefix = ""
        self._ipu_tag = IpuTag()
        self._modes: list[object] = []
        self._sequenced: list[Body] = []
        self._has_entered_a_graph = False

    @property
    def graph(self) -> Graph:
        """The graph that new ops go into."""
        graphs = self._graphs or self._helped()._graphs
        if not graphs:
            raise RuntimeError(
                "No graph is current. Build tensors and ops inside `with ir.main_graph:`, or in "
                "a function passed to `ir.create_graph`."
            )
        return graphs[-1]

    @property
    def ipu_id(self) -> int | None:
        """The IPU index that new ops are tagged with."""
        return self._ipu_tag.ipu

    @property
    def io_tile_set(self) -> bool:
        """Whether `io_tiles` is in force."""
        return self._ipu_tag.tile_set == "io"

    def _root(self, program: Program) -> Body:
        """Return the innermost root of `program` that is open, or else its main graph."""
        bodies = (graph._body for graph in reversed(self._graphs or self._helped()._graphs))
        return next((b for b in bodies if b.is_root and b.program is program), program.main)

    def _helped(self) -> Context:
        """Return the context of the thread that this one is a helper of, or else this context."""
        building = () if self._has_entered_a_graph else tuple(_building)
        return building[0] if len(building) == 1 else self

    def _enter(self, graph: Graph) -> None:
        if self._graphs and self._graphs[-1].ir is not graph.ir:
            raise RuntimeError(
                f"Cannot enter a graph of {graph.ir._program} while a graph of "
                f"{self._graphs[-1].ir._program} is current. Leave that one first."
            )
        self._graphs.append(graph)
        self._has_entered_a_graph = True
        _building.add(self)

    def _leave(self) -> None:
        self._graphs.pop()
        if not self._graphs:
            _building.discard(self)

    def _get_op_settings(self, name: str) -> object:
        """Return what the wrapper of a C++ op passes to its factory, which has no use for it."""
        return name

    def _op_created(self, op: object) -> None:
        """Do nothing: the hooks ran when the factory of a C++ op added it."""

    def _scoped(self, name: str | None) -> str:
        """Return the full name for a new tensor."""
        return f"{self._prefix}{name or 't'}"

    def _origin(self) -> Origin:
        """Describe the innermost line outside this package, and the settings in force there."""
        frame, libraries = sys._getframe(1), tuple(_LIBRARY_FOLDERS)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(libraries):
            frame = frame.f_back
        return Origin(frame.f_code.co_filename, frame.f_lineno, self._prefix, self._ipu_tag)

    def _add_node(self, body: Body, node: Node) -> None:
        """Append `node` to `body`, ordered as `in_sequence` asks."""
        if self._modes and (mode := self._modes[-1]) != "pass":
            if mode not in (True, False):
                raise ValueError(f'`in_sequence` takes True, False or "pass", not {mode!r}.')
            if body.sequence is None:
                body.sequence = SequenceTail()
                self._sequenced.append(body)
            body.sequence.append(node, ordered=bool(mode))
        body.add_node(node)
        body.program.handle._pb_ir.op_id(node)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.context = Context()


_thread = _ThisThread()
_building: set[Context] = set()  # The contexts that are inside a graph.


def get_current_context() -> Context:
    """Return the ambient state."""
    own = _thread.context
    if own._graphs or own._scopes or own._modes or own._ipu_tag != IpuTag():
        return own
    return own._helped()


def get_current_graph() -> Graph:
    """Return the graph that new ops go into. Raises RuntimeError if there is none."""
    return get_current_context().graph


def get_main_graph() -> Graph:
    """Return the main graph of the current graph's Ir."""
    return get_current_context().graph.main_graph


def get_ir() -> Ir:
    """Return the Ir of the current graph."""
    return get_current_context().graph.ir


gcg = get_current_graph
gmg = get_main_graph
gir = get_ir


@contextmanager
def _setting(attribute: str, value: object) -> Iterator[None]:
    previous = getattr(_thread.context, attribute)
    setattr(_thread.context, attribute, value)
    try:
        yield
    finally:
        setattr(_thread.context, attribute, previous)


@contextmanager
def ipu(ipu: int | None) -> Iterator[int | None]:
    """Tag new ops with an IPU index. Tensors report it, but it has no effect on values."""
    with _setting("_ipu_tag", _thread.context._ipu_tag._replace(ipu=ipu)):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Tag new ops with the tile set `"io"`. Tensors report it, but it has no effect on values."""
    with _setting("_ipu_tag", _thread.context._ipu_tag._replace(tile_set="io")):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Put `name/` before the names of new tensors, streams and ops. Yields all open scopes."""
    scopes = [*_thread.context._scopes, name]
    with _setting("_scopes", scopes), _setting("_prefix", f"{_thread.context._prefix}{name}/"):
        yield list(scopes)


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[bool | None]:
    """Declare that new ops run in the order in which they are made.

    Ops always do here, but a Session refuses an in-place write whose order against another use
    of the same elements follows neither from the data flow nor from this declaration.

    Args:
        mode: True orders each op after the one before. False leaves the block's ops unordered
            among themselves, as one step of an enclosing sequence. `"pass"` adds no constraint.
    """
    if mode is None:
        raise TypeError('`None` cannot be passed to `in_sequence`. Use True, False or "pass".')
    _thread.context._modes.append(mode)
    try:
        yield None if mode == "pass" else mode
    finally:
        _thread.context._modes.pop()
        if not _thread.context._modes:
            while _thread.context._sequenced:
                _thread.context._sequenced.pop().sequence = None


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Do nothing, as a context or a decorator. Every op records its source line unasked."""
    yield


def op_debug_context(name: str | Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an op function, bare or with a name, leaving it as it is."""
    return op_debug_context if isinstance(name, str) else name
