"""The ambient state that graphs are built in. There is one for the whole process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from popxl._unsupported import USE_CUSTOM_OP, Refused, unsupported
from popxl.core.ir import Body, Node, Origin, Place

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir

_PACKAGE = os.path.dirname(__file__) + os.sep


class _Sequence:
    """The tail of one graph's `in_sequence` chain."""

    def __init__(self) -> None:
        self._last: Sequence[Node] = ()
        self._unordered: list[Node] = []

    def append(self, node: Node, ordered: bool) -> None:
        if ordered:
            node.after = self._unordered or self._last
            self._last, self._unordered = (node,), []
        else:
            node.after = self._last
            self._unordered.append(node)


class Context:
    """The current graph, name scope, IPU, tile set and ordering mode."""

    _op_created = Refused(USE_CUSTOM_OP)

    def __init__(self) -> None:
        self._graphs: list[Graph] = []
        self._scopes: list[str] = []
        self._prefix = ""
        self._place = Place()
        self._modes: list[object] = []
        self._sequences: dict[Body, _Sequence] = {}

    @property
    def graph(self) -> Graph:
        """The graph that new ops go into."""
        if not self._graphs:
            raise RuntimeError(
                "No graph is current. Build tensors and ops inside `with ir.main_graph:`, or in "
                "a function passed to `ir.create_graph`."
            )
        return self._graphs[-1]

    def _get_op_settings(self, name: str) -> NoReturn:
        """Refuse the first step of adding an op that was compiled from C++."""
        raise unsupported(f"The C++ op '{name}'", USE_CUSTOM_OP)

    def _scoped(self, name: str | None) -> str:
        """Return the full name for a new tensor."""
        return f"{self._prefix}{name or 't'}"

    def _origin(self) -> Origin:
        """Describe the innermost line outside this package, and the settings in force there."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return Origin(frame.f_code.co_filename, frame.f_lineno, self._prefix, self._place)

    def _add_node(self, body: Body, node: Node) -> None:
        """Append `node` to `body`, ordered as `in_sequence` asks."""
        if self._modes and (mode := self._modes[-1]) != "pass":
            if mode not in (True, False):
                raise ValueError(f'`in_sequence` takes True, False or "pass", not {mode!r}.')
            if body not in self._sequences:
                self._sequences[body] = _Sequence()
            self._sequences[body].append(node, ordered=bool(mode))
        body.add_node(node)


_CONTEXT = Context()


def get_current_context() -> Context:
    """Return the ambient state."""
    return _CONTEXT


def get_current_graph() -> Graph:
    """Return the graph that new ops go into. Raises RuntimeError if there is none."""
    return _CONTEXT.graph


def get_main_graph() -> Graph:
    """Return the main graph of the current graph's Ir."""
    return _CONTEXT.graph.main_graph


def get_ir() -> Ir:
    """Return the Ir of the current graph."""
    return _CONTEXT.graph.ir


gcg = get_current_graph
gmg = get_main_graph
gir = get_ir


@contextmanager
def _setting(attribute: str, value: object) -> Iterator[None]:
    previous = getattr(_CONTEXT, attribute)
    setattr(_CONTEXT, attribute, value)
    try:
        yield
    finally:
        setattr(_CONTEXT, attribute, previous)


@contextmanager
def ipu(ipu: int | None) -> Iterator[int | None]:
    """Tag new ops with an IPU index. Tensors report it, but it has no effect on values."""
    with _setting("_place", _CONTEXT._place._replace(ipu=ipu)):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Tag new ops with the tile set `"io"`. Tensors report it, but it has no effect on values."""
    with _setting("_place", _CONTEXT._place._replace(tile_set="io")):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Put `name/` before the names of new tensors, streams and ops. Yields all open scopes."""
    scopes = [*_CONTEXT._scopes, name]
    with _setting("_scopes", scopes), _setting("_prefix", f"{_CONTEXT._prefix}{name}/"):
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
    _CONTEXT._modes.append(mode)
    try:
        yield None if mode == "pass" else mode
    finally:
        _CONTEXT._modes.pop()
        if not _CONTEXT._modes:
            _CONTEXT._sequences.clear()


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Do nothing, as a context or a decorator. Every op records its source line unasked."""
    yield


def op_debug_context(name: str | Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an op function, bare or with a name, leaving it as it is."""
    return op_debug_context if isinstance(name, str) else name
