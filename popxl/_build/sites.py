"""What calls, loops and branches share: binding a callee's inputs, and adding the site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from popxl.core.edit import follow_callee
from popxl import dtypes
from popxl.context import get_current_context
from popxl.core.ir import Body, Kind, Node, Value
from popxl.core.op import Op, Spec
from popxl.errors import PopartError, PopartInternalError
from popxl.graph import Graph
from popxl._build.emit import append
from popxl.tensor import Tensor, value_in
from popxl._build.conversion import to_numpy_exactly

# Host data becomes a constant only once every check has passed.
Argument = Value | np.ndarray


def callee_of(graph: Graph, name: str) -> Body:
    """Return the body of the argument `name`, a graph that the current one must be able to run."""
    parent = get_current_context().graph._body
    if not isinstance(graph, Graph):
        raise TypeError(
            f"`{name}` must be a Graph, but is of type {type(graph).__name__}. "
            "Make one with `ir.create_graph`."
        )
    callee = graph._body
    if callee.program is not parent.program:
        raise ValueError(f"`{name}` ({callee}) belongs to another Ir. Create it in this one.")
    if callee.is_root:
        raise ValueError(
            f"`{name}` is {callee}, which only a Session can run. Move its ops into a "
            "graph from `ir.create_graph`."
        )
    if callee is parent:
        raise PopartError(
            f"Recursion is not supported: {callee} calls itself. Use `ops.repeat` for a loop."
        )
    return callee


def bind(
    callee: Body, positional: Iterable[Any], by_key: Mapping[Tensor, Any] | None, complete: bool
) -> list[Argument]:
    """Return what to pass for each input of `callee`, up to the first that is not given."""
    given = _given(callee, _flattened(callee, positional), by_key or {})
    bound = {
        value: item._value if isinstance(item, Tensor) else _as_array(item, value)
        for value, item in given.items()
    }
    missing = [value for value in callee.inputs if value not in bound]
    if missing and complete:
        raise ValueError(
            f"Not enough inputs have been provided: {callee} takes {len(callee.inputs)}, and "
            f"nothing is given for {', '.join(map(repr, missing))}."
        )
    for value, argument in bound.items():
        if _spec_of(argument) != value.spec:
            source = f"'{argument.name}'" if isinstance(argument, Value) else "the data given"
            raise PopartError(
                f"Input '{value.name}' of {callee} is {describe(value.spec)}, but {source} is "
                f"{describe(_spec_of(argument))}. Arguments are neither broadcast nor cast."
            )
    stop = callee.inputs.index(missing[0]) if missing else None
    return [bound[value] for value in callee.inputs[:stop]]


def by_ref_positions(callee: Body, arguments: Sequence[Argument]) -> frozenset[int]:
    """Return the positions of the arguments that `callee` declares it takes by reference."""
    positions = frozenset(i for i in range(len(arguments)) if callee.inputs[i].by_ref)
    first: dict[Value, int] = {}
    for i, argument in enumerate(arguments):
        if isinstance(argument, Value):
            earlier = first.setdefault(argument, i)
            if earlier != i and not positions.isdisjoint((earlier, i)):
                raise PopartInternalError(
                    f"{argument} is passed to inputs {earlier} and {i} of {callee}, and one of "
                    "them is by reference. Pass a copy, from `ops.identity`, to the other."
                )
    return positions


def add_site(
    op: Op,
    callees: tuple[Body, ...],
    arguments: Sequence[Argument],
    by_ref: frozenset[int] = frozenset(),
    **attrs: Any,
) -> Node:
    """Add a site to the current graph, with a result for each output of its first callee."""
    context = get_current_context()
    parent = context.graph._body
    inputs = tuple(
        item if isinstance(item, Value) else parent.add_constant(context._scoped(None), item)
        for item in arguments
    )
    site = Node(op, inputs, attrs, context._origin(), callees=callees, by_ref=by_ref)
    follow_callee(parent, site)
    append(parent, site, ())
    return site


def describe(spec: Spec) -> str:
    """Spell out a type for an error message."""
    shard = f" and meta shape {spec.meta_shape}" if spec.meta_shape else ""
    return f"{spec.dtype.name} of shape {spec.shape}{shard}"


def _flattened(callee: Body, positional: Iterable[Any]) -> list[Any]:
    """Open each iterable by one level, except an array that fits the input it would fill."""
    items: list[Any] = []
    for item in positional:
        is_single = isinstance(item, Tensor | str | bytes) or not isinstance(item, Iterable)
        if not is_single and hasattr(item, "shape"):
            next_shapes = [value.shape for value in callee.inputs[len(items) : len(items) + 1]]
            is_single = tuple(item.shape) in [(), *next_shapes]
        items.extend([item] if is_single else item)
    return items


def _given(callee: Body, items: list[Any], by_key: Mapping[Tensor, Any]) -> dict[Value, Any]:
    parent = get_current_context().graph._body
    if len(items) > len(callee.inputs):
        raise ValueError(
            f"Too many inputs have been provided: {callee} takes {len(callee.inputs)}, but got "
            f"{len(items)}. A list, or an array that does not fit its input, counts as its items."
        )
    for i, item in enumerate(items):
        if isinstance(item, Tensor):
            value_in(parent, f"inputs[{i}]", item)
    for key in by_key:
        if not isinstance(key, Tensor):
            raise TypeError(f"The keys of `inputs_dict` are inputs of {callee}, not {key!r}.")
        if key._value.body is not callee:
            raise ValueError(
                f"The `inputs_dict` key '{key.id}' is not in the called graph, {callee}. The keys "
                "come from `graph.inputs`, and the values from the current graph."
            )
    for key, item in by_key.items():
        if isinstance(item, Tensor):
            value_in(parent, f"inputs_dict[{key.name}]", item)
    for key in by_key:
        if key._value.kind is not Kind.INPUT:
            raise PopartError(f"The `inputs_dict` key {key._value} is not an input of {callee}.")
    given = dict(zip(callee.inputs, items, strict=False))
    for key, item in by_key.items():
        if key._value in given:
            raise ValueError(
                f"Graph input tensor is specified twice: {key._value} of {callee} is given both "
                "by position and in `inputs_dict`."
            )
        given[key._value] = item
    return given


def _as_array(data: Any, target: Value) -> np.ndarray:
    problem = f"Input {target} of {target.body} takes a Tensor or numeric data, not {data!r}."
    if data is None or isinstance(data, str | bytes):
        raise TypeError(problem)
    try:
        array = to_numpy_exactly(data, target.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{problem} {error}") from None
    if array.size == 0:
        raise TypeError(f"{problem} It has no elements.")
    return array


def _spec_of(argument: Argument) -> Spec:
    if isinstance(argument, Value):
        return argument.spec
    return Spec(argument.shape, dtypes.dtype.as_dtype(argument.dtype))
