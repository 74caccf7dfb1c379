"""Nests: dicts, lists and tuples inside each other. Anything else is a leaf, None included."""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

Path = tuple[Hashable, ...]  # The keys and indices that lead to a leaf.


def is_nest(x: object) -> bool:
    """Whether `x` is not a leaf."""
    return isinstance(x, dict | list | tuple)


def children(nest: Any) -> dict[Any, Any]:
    """Return the items of a dict, a list or a tuple, by key or index."""
    return nest if isinstance(nest, dict) else dict(enumerate(nest))


def parts(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield `nest` and then all that is inside it, in order, each with its path."""
    yield path, nest
    if is_nest(nest):
        for key, child in children(nest).items():
            yield from parts(child, (*path, key))


def items(nest: Any) -> list[tuple[Path, Any]]:
    """Return the leaves in order, each with its path."""
    return [(path, part) for path, part in parts(nest) if not is_nest(part)]


def leaves(nest: Any, kind: Any = object) -> list[Any]:
    """Return the leaves in order, or those that are instances of `kind`."""
    return [leaf for _, leaf in items(nest) if isinstance(leaf, kind)]


def mapped(function: Callable[[Path, Any], Any], nest: Any, path: Path = ()) -> Any:
    """Return a nest like `nest`, with `function(path, leaf)` for each leaf."""
    if not is_nest(nest):
        return function(path, nest)
    new = {key: mapped(function, child, (*path, key)) for key, child in children(nest).items()}
    if not isinstance(nest, dict):
        return getattr(nest, "_make", type(nest))(new.values())
    same_kind = copy.copy(nest)
    same_kind.update(new)
    return same_kind


def refilled(nest: Any, kind: Any, new: Any) -> Any:
    """Return a nest like `nest`, with the items of `new` for the leaves that are of `kind`."""
    remaining = iter(new)
    return mapped(lambda _, leaf: next(remaining) if isinstance(leaf, kind) else leaf, nest)


def matched(model: Any, given: Any, name: str, error: type[Exception] = ValueError) -> list[Any]:
    """Return what `given` has in the place of each leaf of `model`. Dicts are matched by key.

    Raises:
        error: If `given`, which a message calls `name`, has another structure.
    """
    if not is_nest(model):
        return [given]
    is_same_kind = is_nest(given) and isinstance(given, dict) == isinstance(model, dict)
    if not is_same_kind or children(given).keys() != children(model).keys():
        raise error(f"`{name}` must be {_outline(model)}, but is {_outline(given, model)}.")
    return [
        part
        for key, child in children(model).items()
        for part in matched(child, given[key], spelled(name, (key,)), error)
    ]


def spelled(name: str, path: Path) -> str:
    """Return the Python expression for a part of the nest `name`."""
    return name + "".join(f"[{key!r}]" for key in path)


def _outline(x: Any, beside: Any = None) -> str:
    if not isinstance(x, dict):
        return f"a list or tuple of {len(x)}" if is_nest(x) else repr(x)
    if not isinstance(beside, dict):
        return f"a dict with the keys {list(x)}" if len(x) < 9 else f"a dict with {len(x)} keys"
    lacking, extra = [k for k in beside if k not in x], [k for k in x if k not in beside]
    problems = [f"lacks {lacking[:8]}"] * bool(lacking) + [f"also has {extra[:8]}"] * bool(extra)
    return f"one that {' and '.join(problems)}"
