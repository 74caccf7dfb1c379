"""Finding the input of a graph that each argument of a site is meant for."""

from collections.abc import Iterable, Mapping
from typing import Any

from popxl._build import nests
from popxl.context import get_current_context
from popxl.core.ir import Body, Kind, Value
from popxl.errors import PopartError
from popxl.tensor import Tensor, value_in


def captured_inputs(callee: Body) -> set[Value]:
    """Return the inputs that a site binds unasked."""
    return set(callee.captures.values()).difference(callee.made_from.values())


def given_inputs(
    callee: Body,
    positional: Iterable[Any],
    by_key: Mapping[Tensor, Any],
    keywords: Mapping[str, Any],
) -> dict[Value, Any]:
    """Return the host data or the current graph's value for each input that is given one."""
    unasked = captured_inputs(callee)
    slots = [value for value in callee.inputs if value not in unasked]
    items = _flattened(callee, slots, positional)
    if len(items) > len(slots):
        raise ValueError(
            f"Too many inputs have been provided: {callee} takes {len(slots)}, but got "
            f"{len(items)}. A list, or an array that does not fit its input, counts as its items."
        )
    given = {slots[i]: _here(f"inputs[{i}]", item) for i, item in enumerate(items)}
    for value, item in [*_by_key(callee, by_key), *_by_keyword(callee, slots, keywords)]:
        if value in given:
            raise ValueError(
                f"Graph input tensor is specified twice: {value} of {callee} is given in more "
                "than one way, by position, by keyword or in `inputs_dict`."
            )
        given[value] = item
    return given


def _here(name: str, item: Any) -> Any:
    parent = get_current_context().graph._body
    return value_in(parent, name, item) if isinstance(item, Tensor) else item


def _flattened(callee: Body, slots: list[Value], positional: Iterable[Any]) -> list[Any]:
    """Open each iterable by one level, and each nest that has tensors or dicts to its end.

    An array that fits the input that it would fill stays whole.
    """
    items: list[Any] = []

    def add(item: Any, may_open: bool) -> None:
        following = slots[len(items) : len(items) + 1]
        is_single = isinstance(item, Tensor | str | bytes) or not isinstance(item, Iterable)
        if not is_single and hasattr(item, "shape"):
            is_single = tuple(item.shape) in [(), *(value.shape for value in following)]
        if isinstance(item, dict) and following and nests.leaves(item):
            items.extend(_in_order(callee, slots[len(items) :], item))
        elif isinstance(item, dict):
            items.extend(nests.leaves(item))
        elif is_single or not (may_open or _is_structure(item)):
            items.append(item)
        else:
            for part in item:
                add(part, may_open=False)

    for item in positional:
        add(item, may_open=True)
    return items


def _is_structure(item: Any) -> bool:
    """Whether a nest stands for several inputs or none, and not for the data of one."""
    has_inputs = any(isinstance(part, Tensor | dict) for _, part in nests.parts(item))
    return has_inputs or (nests.is_nest(item) and not nests.leaves(item))


def _in_order(callee: Body, slots: list[Value], given: dict[Any, Any]) -> list[Any]:
    """Return the leaves of `given` in the order of the dict that `slots` start with."""
    for name, parameter in callee.parameters.items():
        for path, part in nests.parts(parameter):
            if isinstance(part, dict) and nests.leaves(part)[:1] == slots[:1]:
                return nests.matched(part, given, nests.spelled(name, path))
    raise ValueError(
        f"A dict is given where {callee} takes {slots[0]}, which was not made from one. Pass its "
        "items by position, by keyword or in `inputs_dict`."
    )


def _by_key(callee: Body, by_key: Mapping[Tensor, Any]) -> list[tuple[Value, Any]]:
    for key in by_key:
        if not isinstance(key, Tensor):
            raise TypeError(f"The keys of `inputs_dict` are inputs of {callee}, not {key!r}.")
        if key._value.body is not callee:
            raise ValueError(
                f"The `inputs_dict` key '{key.id}' is not in the called graph, {callee}. The keys "
                "come from `graph.inputs`, and the values from the current graph."
            )
    pairs = [(key._value, _here(f"inputs_dict[{key.name}]", item)) for key, item in by_key.items()]
    for value, _ in pairs:
        if value.kind is not Kind.INPUT:
            raise PopartError(f"The `inputs_dict` key {value} is not an input of {callee}.")
    return pairs


def _by_keyword(
    callee: Body, slots: list[Value], keywords: Mapping[str, Any]
) -> list[tuple[Value, Any]]:
    known = {value.name: value for value in slots} | callee.keywords if keywords else {}
    pairs: list[tuple[Value, Any]] = []
    for name, item in keywords.items():
        if name not in known:
            raise TypeError(
                f"{callee} has no input `{name}`. It takes {list(callee.keywords or known)}, and an "
                "argument that held no tensor was fixed when the graph was made."
            )
        parts = [_here(name, part) for part in nests.matched(known[name], item, name)]
        pairs += zip(nests.leaves(known[name]), parts, strict=True)
    return pairs
