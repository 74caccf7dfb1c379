"""Closures: graphs that may use the tensors around them, as a Python function would.

    def f(x):                graph f(x, w):
        return x @ w    ->     return matmul(x, w)

Each such tensor is *captured*: it becomes one more input, which every site binds unasked, and by
reference if the graph writes it. That site may be in a graph from `create_graph`, which then
captures the tensor in turn. So an optimizer reaches its variables from any depth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from popxl._build import nests
from popxl._build.graph_function import name_of
from popxl._build.sites import add_site, bind, by_ref_positions
from popxl.context import get_current_context, in_sequence
from popxl.core import edit
from popxl.core.builtins import CALL
from popxl.core.ir import Body, Value
from popxl.graph import Graph
from popxl.tensor import Tensor, constant, value_in


@dataclass(frozen=True)
class Closure:
    """A graph, and the nest that its function returned, whose Tensors are its outputs."""

    body: Body
    returned: Any

    def call(self, *arguments: Any) -> Any:
        """Add a call on the Tensors in `arguments`, and return a nest like `returned`."""
        operands = bind(self.body, nests.leaves(arguments, Tensor), None, complete=True)
        site = add_site(CALL, (self.body,), operands, by_ref_positions(self.body, operands))
        return self.results(site.outputs)

    def results(self, values: Sequence[Value]) -> Any:
        """Return a nest like `returned`, made of the first results of a site."""
        return nests.refilled(self.returned, Tensor, map(Tensor._of, values))


def trace(fn: Callable[..., Any], *arguments: Any, name: str | None = None) -> Closure:
    """Call `fn` once in a new closure, with an input for each Tensor in `arguments`."""
    context = get_current_context()
    graph = context.graph.ir.create_empty_graph(name or name_of(fn))
    body = graph._body

    def as_input(path: nests.Path, leaf: Any) -> Any:
        return input_like(leaf, path[1:]) if isinstance(leaf, Tensor) else leaf

    body.enclosing = tuple(each._body for each in context._graphs)
    try:
        with graph, in_sequence():
            returned = fn(*nests.mapped(as_input, arguments))
            body.outputs = [value_in(body, "result", t) for t in nests.leaves(returned, Tensor)]
    except BaseException:
        edit.erase_body(body)
        raise
    finally:
        body.enclosing = None
    return Closure(body, returned)


def input_like(t: Any, path: nests.Path, by_ref: bool = False) -> Tensor:
    """Append an input of the type of `t` to the current graph, named after a path to `t`."""
    name = "_".join(map(str, path)) or getattr(t, "name", "t")
    return Tensor._of(get_current_context().graph._body.add_input(name, t, by_ref))


def with_constants(nest: Any, name: str) -> Any:
    """Return the nest that errors call `name`, with a constant for each number or array."""

    def as_tensor(path: nests.Path, leaf: Any) -> Tensor | None:
        try:
            return leaf if isinstance(leaf, Tensor | None) else constant(leaf)
        except TypeError:
            raise TypeError(
                f"`{nests.spelled(name, path)}` is of type {type(leaf).__name__}, but must be a "
                "Tensor, a number, an array, None, or a dict, list or tuple of those."
            ) from None

    return nests.mapped(as_tensor, nest)


def graph_of(fn: Callable[[], Any]) -> Graph:
    """Return the closure of a function without arguments, as a graph that any site can run."""
    return Graph._of(trace(fn).body)
