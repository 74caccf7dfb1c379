"""Trees whose leaves are addressed by dotted keys, such as `decoder.0.weight`."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from popxl_addons.utils import OrderedDict

V = TypeVar("V")
W = TypeVar("W")
Tree = TypeVar("Tree", bound="DotTree[Any]")
Key = str | int


def sanitise(name: str) -> str:
    """Turn `name` into one part of a key, with `_` for each character that cannot be in one."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def to_mapping(key: DotTree[V], value: DotTree[W]) -> dict[V, W]:
    """Map each leaf of `key` to the leaf of `value` with the same dotted key, if there is one."""
    values = value.to_dict()
    return {leaf: values[name] for name, leaf in key.to_dict().items() if name in values}


def _parts(key: Key) -> list[str]:
    """Return the parts of a key under which something is to be stored."""
    parts = str(key).split(".") if isinstance(key, str | numbers.Integral) else [""]
    if not all(part.isidentifier() or part.isdecimal() for part in parts):
        raise ValueError(
            f"{key!r} is not a valid key. Use an int from 0 up, or Python identifiers and whole "
            "numbers joined by dots. `sanitise` makes an identifier of any name."
        )
    return parts


class DotTree(Generic[V]):
    """A tree in insertion order. `tree.a.b`, `tree["a"]["b"]` and `tree["a.b"]` are the same.

    A value that is a `DotTree` is a subtree, and is held by reference. Anything else is a leaf.
    A tree is true even when it is empty.
    """

    def __init__(self, /, **kwargs: Any) -> None:
        self._map: dict[str, Any] = {}
        for key, value in kwargs.items():
            self.insert(key, value)

    def get(self, key: Key) -> Any:
        """Return the leaf or subtree at `key`. The key -1 means the largest numeric key."""
        parent, name = self._locate(key)
        return parent._map[name]

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __getattr__(self, key: str) -> Any:
        if key == "_map":  # Copying and unpickling look for attributes before there is one.
            raise AttributeError(key)
        try:
            return self.get(key)
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __contains__(self, key: Key) -> bool:
        try:
            self._locate(key)
        except KeyError:
            return False
        return True

    def _absolute(self, key: Key) -> str:
        """Return `key` as a string, counting a negative one back from the largest numeric key."""
        if isinstance(key, numbers.Integral) and int(key) < 0:
            end = max((int(name) + 1 for name in self._map if name.isdecimal()), default=0)
            return str(end + int(key))
        return str(key)

    def _locate(self, key: Key) -> tuple[DotTree[V], str]:
        """Return the tree that holds `key` at its top level, and the last part of `key`."""
        found: Any = self
        for part in self._absolute(key).split("."):
            parent = found
            if not isinstance(parent, DotTree) or part not in parent._map:
                keys = parent.keys() if isinstance(parent, DotTree) else "none: it is a leaf"
                raise KeyError(
                    f"This {type(self).__name__} has no {key!r}. The keys where '{part}' should be "
                    f"are {keys}."
                )
            found = parent._map[part]
        return parent, part

    def insert(self, key: Key, value: Any, overwrite: bool = False) -> None:
        """Store a leaf or a subtree at `key`, making the subtrees on the way.

        Without `overwrite`, the first part of `key` must be new. With it, the subtrees on the way
        are replaced by copies, so other trees that hold them do not change.
        """
        *path, name = self._check_insert(key, overwrite)
        tree: DotTree[V] = self
        for part in path:
            old = tree._map.get(part)
            new = type(old)() if isinstance(old, DotTree) else type(self)()
            new._map.update(old._map if isinstance(old, DotTree) else {})
            tree._map[part] = new
            tree = new
        tree._map[name] = value

    def _check_insert(self, key: Key, overwrite: bool) -> list[str]:
        """Raise ValueError unless `key` can be inserted, and return its parts."""
        parts = _parts(key)
        if parts[0] in self._map and not overwrite:
            raise ValueError(
                f"{key!r} cannot be inserted, because '{parts[0]}' already exists. Choose another "
                "name, or pass `overwrite=True`."
            )
        return parts

    def update(self, values: DotTree[V], overwrite: bool = False) -> None:
        """Insert each top-level entry of a copy of `values`."""
        for key in values._map:
            self._check_insert(key, overwrite)
        self._map.update(values.copy()._map)

    def pop(self, key: Key) -> Any:
        """Remove and return the leaf or subtree at `key`."""
        parent, name = self._locate(key)
        return parent._map.pop(name)

    def copy(self) -> Self:
        """Return new trees at every level, with the same leaves."""
        tree = type(self)()
        tree._map = {key: x.copy() if isinstance(x, DotTree) else x for key, x in self._map.items()}
        return tree

    def _as(self, cls: type[Tree], fn: Callable[[V], Any]) -> Tree:
        """Like `map`, but give trees of class `cls`, and keep empty subtrees."""
        tree = cls()
        for key, x in self._map.items():
            tree._map[key] = x._as(cls, fn) if isinstance(x, DotTree) else fn(x)
        return tree

    def map(self, fn: Callable[[V], Any]) -> Self:
        """Return a tree with `fn` applied to each leaf, and without empty subtrees."""
        return self._from_items((key, fn(leaf)) for key, leaf in self._leaves())

    def filter_keys(self, keys: Iterable[Key]) -> Self:
        """Return a tree with just these leaves or subtrees, in this order."""
        return self._from_items((self._absolute(key), self.get(key)) for key in keys)

    def keys(self) -> list[str]:
        """Return the top-level keys."""
        return list(self._map)

    def values(self) -> list[Any]:
        """Return the top-level leaves and subtrees."""
        return list(self._map.values())

    def len(self) -> int:
        """Return the number of top-level entries."""
        return len(self._map)

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, V]]:
        for key, x in self._map.items():
            if isinstance(x, DotTree):
                yield from x._leaves(f"{prefix}{key}.")
            else:
                yield prefix + key, x

    def to_dict(self) -> OrderedDict[str, V]:
        """Return the leaves by dotted key, depth first."""
        return OrderedDict(self._leaves())

    def keys_flat(self) -> list[str]:
        """Return the dotted key of each leaf, depth first."""
        return list(self.to_dict())

    def values_flat(self) -> list[V]:
        """Return the leaves, depth first."""
        return list(self.to_dict().values())

    def len_flat(self) -> int:
        """Return the number of leaves."""
        return len(self.to_dict())

    def unpack(self) -> tuple[tuple[str, ...], tuple[V, ...]]:
        """Return the dotted keys, sorted as strings, and their leaves."""
        leaves = self.to_dict()
        keys = tuple(sorted(leaves))
        return keys, tuple(leaves[key] for key in keys)

    def to_mapping(self, values: DotTree[W]) -> dict[V, W]:
        """Map each leaf to the leaf of `values` with the same dotted key, if there is one."""
        return to_mapping(self, values)

    @classmethod
    def from_dict(cls, d: Mapping[Any, Any]) -> Self:
        """Return the tree with these dotted keys. Common prefixes become one subtree."""
        return cls._from_items(d.items())

    @classmethod
    def pack(cls, keys: Iterable[Key], values: Iterable[Any]) -> Self:
        """Return the tree with these dotted keys and values: the inverse of `unpack`."""
        return cls.from_dict(dict(zip(keys, values, strict=False)))

    @classmethod
    def _from_items(cls, items: Iterable[tuple[Key, Any]]) -> Self:
        tree = cls()
        for key, value in items:
            found: Any = tree
            for part in _parts(key):
                if not isinstance(found, DotTree):
                    raise ValueError(f"{key!r} is below a key that is given as a leaf.")
                if part not in found._map:
                    break
                found = found._map[part]
            else:
                raise ValueError(f"The key {key!r} is given more than once.")
            tree.insert(key, value, overwrite=True)
        return tree

    def _clear(self) -> None:
        """Remove every leaf, but keep the subtree objects."""
        self._map = {key: x for key, x in self._map.items() if isinstance(x, DotTree)}
        for subtree in self._map.values():
            subtree._clear()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()!r})"
