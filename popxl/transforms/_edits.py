"""The changes that autodiff makes to an Ir, kept so that a failure can take them back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from popxl.core.builtins import CALL
from popxl.core.ir import Body, Node, Program, Value
from popxl.ops._sites import follow_callee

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

        def undo() -> None:
            del self._program.bodies[body.name]
            for callee in body.callees:
                callee.sites = [site for site in callee.sites if site[0] is not body]

        self._undo.append(undo)
        return body

    def expose(self, body: Body, saved: Sequence[Value]) -> None:
        """Make each of `saved` an input or an output at every call of `body`."""
        count, appended = len(body.outputs), body.saved_outputs
        inputs, outputs = set(body.inputs), set(body.outputs)
        hidden = [value for value in saved if value not in inputs and value not in outputs]
        body.outputs += hidden
        body.saved_outputs = appended.union(hidden)

        def undo() -> None:
            del body.outputs[count:]
            body.saved_outputs = appended

        self._undo.append(undo)
        wanted = set(saved) - inputs
        for parent, site in body.sites:
            if site.op is CALL and not wanted.isdisjoint(body.outputs[len(site.outputs) :]):
                self._extend(parent, site)

    def _extend(self, parent: Body, site: Node) -> None:
        outputs = site.outputs
        follow_callee(parent, site)

        def undo() -> None:
            for value in site.outputs[len(outputs) :]:
                del parent.values[value.name]
            site.outputs = outputs

        self._undo.append(undo)
