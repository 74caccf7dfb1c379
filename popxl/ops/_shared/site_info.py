"""What the info objects of calls, loops and branches have in common."""

from collections.abc import Sequence
from typing import TypeVar

from popxl.core.ir import Node, Value
from popxl.tensor import Tensor

T = TypeVar("T")


class SiteInfo:
    """A live view of the place where one graph runs another."""

    def __init__(self, site: Node) -> None:
        self._site = site

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The parent's tensors that the site reads, in order."""
        return tuple(map(Tensor._of, self._site.inputs))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The parent's tensors that the site makes, in order."""
        return tuple(map(Tensor._of, self._site.outputs))

    def parent_input(self, idx: int) -> Tensor:
        """Return the site's input `idx`. Negative indices do not count from the end."""
        return Tensor._of(self._at(self._site.inputs, idx, "input"))

    def parent_output(self, idx: int) -> Tensor:
        """Return the site's output `idx`. Negative indices do not count from the end."""
        return Tensor._of(self._at(self._site.outputs, idx, "output"))

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """Return the parent's tensor for an input, or else an output, of a called graph."""
        site, value = self._site, _value_of(graph_tensor)
        for i, callee in enumerate(site.callees):
            for what, inner, outer in (
                ("input", callee.inputs, site.arguments(i)),
                ("output", callee.outputs, site.outputs),
            ):
                if value in inner:
                    return Tensor._of(self._at(outer, inner.index(value), what))
        raise ValueError(
            f"'{value.id}' is neither an input nor an output of "
            f"{' or '.join(map(repr, site.callees))}, which {site} runs."
        )

    def _position(self, parent_tensor: Tensor) -> int:
        """Return the first place of `parent_tensor` among the site's inputs."""
        value = _value_of(parent_tensor)
        if value not in self._site.inputs:
            raise ValueError(f"'{value.id}' is not an input of {self._site}.")
        return self._site.inputs.index(value)

    def _at(self, items: Sequence[T], idx: int, what: str, first: int = 0) -> T:
        if not first <= idx < first + len(items):
            raise IndexError(
                f"{self._site} has no {what} {idx}: there are {len(items)}, counted from {first}."
            )
        return items[idx - first]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self._site}]"


def _value_of(t: Tensor) -> Value:
    if not isinstance(t, Tensor):
        raise TypeError(f"Expected a Tensor, but got {t!r}.")
    return t._value
