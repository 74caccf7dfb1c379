"""Building a graph only once for each function and kind of arguments."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import popxl
from popxl import Graph, Tensor, TensorSpec, ops
from popxl._build.signatures import ByHash, by_value, leaf_key
from popxl_addons import _core
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs

T = TypeVar("T")


def _key(x: Any) -> Hashable:
    """Return what decides whether two arguments lead to the same graph."""
    if isinstance(x, list | tuple):
        return list, tuple(map(_key, x))
    if isinstance(x, Mapping) and not isinstance(x, TensorSpec):
        return dict, tuple((by_value(name), _key(item)) for name, item in x.items())
    if isinstance(x, GraphWithNamedArgs):
        return GraphWithNamedArgs, x.graph
    if isinstance(x, BoundGraph):
        return BoundGraph, x.graph, frozenset((name, _key(t)) for name, t in x.args.items())
    return leaf_key(x)


class GraphCache:
    """Remembers the graphs that it has built, in any number of Irs, and keeps no Ir alive."""

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Like `Ir.create_graph` on the current Ir, but return an earlier graph if one fits.

        It fits if `fn` has the same type and hash, the IPU and tile set are the same, tensors have
        the same specs, and all other arguments are equal.
        """
        return self._remember(
            fn, args, kwargs, lambda: popxl.gir().create_graph(fn, *args, **kwargs)
        )

    def _remember(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        make: Callable[[], T],
    ) -> T:
        made = _core.owned_by(popxl.gir(), self)
        key = ByHash(fn), _core.current_ipu_tag(), _key(_core.bound_arguments(fn, args, kwargs))
        if key not in made:
            made[key] = make()
        return made[key]


def function(fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """Make `fn` call a cached graph of itself, and return the tuple of that graph's outputs."""
    cache = GraphCache()

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        graph = cache.create_graph(fn, *args, **kwargs)
        return ops.call(graph, *_core.tensor_arguments(fn, args, kwargs))

    return call
