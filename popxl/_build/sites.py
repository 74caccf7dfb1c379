"""What calls, loops and branches share: binding a callee's inputs, and adding the site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from popxl.core.edit import follow_callee
from popxl import dtypes
from popxl.context import get_current_context
from popxl._build.arguments import given_inputs
from popxl.core.aliasing import Aliases
from popxl.core.ir import Body, Kind, Mode, Node, Value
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
    callee: Body,
    positional: Iterable[Any],
    by_key: Mapping[Tensor, Any] | None,
    complete: bool,
    keywords: Mapping[str, Any] = {},
) -> list[Argument]:
    """Return what to pass for each input of `callee`, up to the first that is not given."""
    given = given_inputs(callee, positional, by_key or {}, keywords)
    bound: dict[Value, Argument] = {
        value: item if isinstance(item, Value) else _as_array(item, value)
        for value, item in given.items()
    }
    for value, captured in captured_arguments(callee).items():
        if bound.setdefault(value, captured) is not captured and value in callee.made_from.values():
            raise ValueError(
                f"Input '{value.name}' of {callee} must be given '{captured.name}', because the "
                "graph also uses that tensor directly, as an optimizer does. Make another graph."
            )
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


def captured_arguments(callee: Body) -> dict[Value, Value]:
    """Return the current graph's value for each input through which `callee` captures one."""
    parent = get_current_context().graph._body

    def in_parent(value: Value) -> Value:
        if parent.is_root or parent.can_use(value):
            return value_in(parent, value.name, Tensor._of(value))
        return parent.capture(value)

    captures = callee.captures.items()
    return {inner: in_parent(outer) for outer, inner in captures if inner.kind is Kind.INPUT}


def by_ref_positions(callee: Body, arguments: Sequence[Argument]) -> frozenset[int]:
    """Return the positions of what `callee` takes by reference, or has captured and writes."""
    inputs, captured = callee.inputs[: len(arguments)], set(callee.captures.values())
    positions = frozenset(i for i, value in enumerate(inputs) if value.by_ref)
    first: dict[Value, int] = {}
    for i, argument in enumerate(arguments):
        if isinstance(argument, Value) and inputs[i] not in captured:
            earlier = first.setdefault(argument, i)
            if earlier != i and not positions.isdisjoint((earlier, i)):
                raise PopartInternalError(
                    f"{argument} is passed to inputs {earlier} and {i} of {callee}, and one of "
                    "them is by reference. Pass a copy, from `ops.identity`, to the other."
                )
    if not captured:
        return positions
    aliases = Aliases(callee)
    written = {root for node in callee.nodes for t in node.written for root in aliases.roots(t)}
    shared = [i for i, value in enumerate(inputs) if value in captured or value.by_ref]
    positions |= {i for i in shared if inputs[i] in written}
    if positions:
        _require_apart(callee, [(arguments[i], i in positions) for i in shared])
    return positions


def _require_apart(callee: Body, operands: list[tuple[Argument, bool]]) -> None:
    """Raise if an operand that is written overlaps another, which would not see the write."""
    values = [(x, is_written) for x, is_written in operands if isinstance(x, Value)]
    parent = get_current_context().graph._body
    has_aliases = any(x.producer and x.producer.mode is not Mode.FRESH for x, _ in values)
    roots = Aliases(parent).roots if has_aliases else lambda value: (value,)
    seen: dict[Value, tuple[Value, bool]] = {}
    for value, is_written in values:
        for root in roots(value):
            if root in seen and (is_written or seen[root][1]):
                raise ValueError(
                    f"{callee} writes '{root.name}', but reaches it twice: as "
                    f"'{seen[root][0].name}' and as '{value.name}'. Use the tensor under one name, "
                    "either as an argument by reference or directly, and make its views inside."
                )
            seen[root] = value, is_written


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
