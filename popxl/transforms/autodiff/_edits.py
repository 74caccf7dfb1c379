"""The changes that autodiff makes to an Ir, kept so that a failure can take them back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from popxl.core import edit
from popxl.core.builtins import CALL
from popxl.core.ir import Body, Node, Program, Value

T = TypeVar("T")


def own_outputs(body: Body) -> list[Value]:
    """Return the outputs of `body`, less those that are there only for a gradient graph."""
    return [value for value in body.outputs if value not in body.saved_outputs]


class Edits:
    """Makes each change, and notes how to undo it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._undo: list[Callable[[], object]] = []

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's changes if it raises."""
        start = len(self._undo)
        try:
            yield
        except BaseException:
            while len(self._undo) > start:
                self._undo.pop()()
            raise

    def remember(self, memo: dict[Any, T], key: object, make: Callable[[], T]) -> T:
        """Return `memo[key]`, made if need be. It is forgotten if its graphs are taken back."""
        if key not in memo:
            memo[key] = make()
            self._undo.append(lambda: memo.pop(key))
        return memo[key]

    def add_body(self, name: str) -> Body:
        """Add an empty body."""
        body = self._program.add_body(name)
        self._undo.append(lambda: edit.erase_body(body))
        return body

    def expose(self, body: Body, saved: Sequence[Value]) -> None:
        """Make each of `saved` an input or an output at every call of `body`."""
        count = len(body.outputs)
        inputs, outputs = set(body.inputs), set(body.outputs)
        hidden = [value for value in saved if value not in inputs and value not in outputs]
        body.outputs += hidden
        body.saved_outputs = body.saved_outputs.union(hidden)
        self._undo.append(lambda: edit.erase_outputs(body, range(count, len(body.outputs))))
        wanted = set(saved) - inputs
        for parent, site in body.sites:
            if site.op is CALL and not wanted.isdisjoint(body.outputs[len(site.outputs) :]):
                self._extend(parent, site)

    def stack(self, body: Body, saved: Sequence[Value], carried: int) -> None:
        """Make each of `saved` an output that every scan of `body` stacks."""
        count, stacked = len(body.outputs), set(body.outputs[carried:])
        body.outputs += [value for value in saved if value not in stacked]
        self._undo.append(lambda: edit.erase_outputs(body, range(count, len(body.outputs))))
        for parent, site in body.sites:
            self._extend(parent, site)

    def _extend(self, parent: Body, site: Node) -> None:
        count = len(site.outputs)
        edit.follow_callee(parent, site)
        self._undo.append(lambda: edit.erase_results(parent, site, range(count, len(site.outputs))))
