"""The base class of objects that build a graph."""

import itertools
import numbers
import reprlib
import textwrap
from typing import Any

from popxl import dtypes
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor

_SHOWN = numbers.Number | str | dtypes.dtype | ReplicaGrouping | Tensor


class Module:
    """A graph-building function with state: `build` can keep the inputs it adds as attributes.

    Pass an instance to `Ir.create_graph`, or call it to add its ops to the current graph. Its
    `repr` shows the settings, tensors and modules among its attributes.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `build` in the current graph."""
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add this module's ops and return their results. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        items = [f"{name}={text}" for name, value in public.items() if (text := _shown(value))]
        return _bracketed(f"{type(self).__name__}(", items, ")")


def _shown(value: object, depth: int = 3) -> str | None:
    """Return the text of an attribute, or None if it is bulky or tells nothing."""
    if isinstance(value, Module | _SHOWN):
        return reprlib.repr(value) if isinstance(value, str) else repr(value)
    if not (depth and isinstance(value, list | tuple | dict) and value):
        return None
    members = list(value.values() if isinstance(value, dict) else value)
    if all(isinstance(member, numbers.Number | str) for member in members):
        return reprlib.repr(value)
    texts = [text for member in members if (text := _shown(member, depth - 1))]
    if len(texts) < len(members):
        return None
    if isinstance(value, dict):
        return _bracketed("{", [f"{k!r}: {v}" for k, v in zip(value, texts, strict=True)], "}")
    runs = [(len(list(run)), text) for text, run in itertools.groupby(texts)]
    return _bracketed("[", [f"{n} x {text}" if n > 1 else text for n, text in runs], "]")


def _bracketed(opening: str, items: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= 80 and "\n" not in line:
        return line
    return opening + "\n" + "".join(textwrap.indent(f"{x},\n", "  ") for x in items) + closing
