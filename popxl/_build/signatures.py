"""Deciding whether two sets of arguments lead a function to build the same graph."""

from collections.abc import Hashable
from typing import Any

from popxl._build.tensor_spec import TensorSpec
from popxl.tensor import Tensor


class ByHash:
    """Compares an object by type and hash. It holds the object, so no other can get that hash."""

    def __init__(self, x: Hashable) -> None:
        self._held, self._key = x, (type(x), hash(x))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByHash) and self._key == other._key


def by_value(x: Any) -> Hashable:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(x).__eq__ is object.__eq__:
        return ByHash(x)
    # The type comes first, because comparing a graph or a grouping with a stranger raises.
    kind: Any = type(x)
    return kind, x.hex() if isinstance(x, float) else x


def leaf_key(x: Any) -> Hashable:
    """Return the key of an argument that is no container: a tensor's type, and else its value."""
    if isinstance(x, Tensor | TensorSpec):
        return TensorSpec, tuple(x.shape), x.dtype, tuple(x.meta_shape or ())
    if not isinstance(x, Hashable):
        raise TypeError(
            f"A graph cannot be cached for an argument of type {type(x).__name__}, which has no "
            "hash. Pass a hashable value, such as a frozen dataclass, or close over it."
        )
    return by_value(x)
