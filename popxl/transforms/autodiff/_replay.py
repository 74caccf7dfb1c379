"""Computing forward values again, without the side effects that came with them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from popxl.core import edit
from popxl.core.builtins import CALL, LOOPS, REPEAT_WHILE, TRANSFERS
from popxl.core.ir import Body, Kind, Node, Value
from popxl.errors import PopartError
from popxl.lowering.functionalise.printing import PRINTING_OPS
from popxl.ops._custom import without_callbacks
from popxl.transforms.autodiff._builder import BodyBuilder
from popxl.transforms.autodiff._edits import Edits
from popxl.transforms.autodiff._flow import Positions, bound_arguments, carried_closure, positions


class _Slice(NamedTuple):
    """The part of a body that some values depend on."""

    nodes: list[Node]
    values: set[Value]


class Replayer:
    """Makes copies of graphs that compute chosen values and do nothing else.

    A copy has the inputs of its original, in the same places. Those it ignores are given zeros.
    """

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._slices: dict[tuple[Body, frozenset[Value]], _Slice] = {}
        self._copies: dict[tuple[Body, tuple[Value, ...], frozenset[Value]], Body] = {}

    def inputs_needed(self, body: Body, wanted: Iterable[Value]) -> Positions:
        """Return the inputs of `body` that `wanted` are computed from."""
        return positions(body.inputs, self._slice(body, frozenset(wanted)).values)

    def carries_needed(self, loop: Node, wanted: Positions) -> Positions:
        """Return the carried positions that `loop` must keep up to date for the `wanted` ones."""
        body = loop.callees[0]
        return carried_closure(
            loop, wanted, lambda now: self.inputs_needed(body, (body.outputs[i] for i in now))
        )

    def recompute(
        self,
        builder: BodyBuilder,
        body: Body,
        wanted: Sequence[Value],
        argument: Callable[[int], Value],
        **attrs: bool,
    ) -> tuple[Value, ...]:
        """Append a call that gives `wanted`, values of `body`, if input `i` is `argument(i)`."""
        if not wanted:
            return ()
        needed = self.inputs_needed(body, wanted)
        operands = [
            argument(i) if i in needed else builder.zeros(value.spec)
            for i, value in enumerate(body.inputs)
        ]
        copy = self._copy(builder, body, tuple(wanted), frozenset(wanted))
        return builder.add_site(CALL, (copy,), operands, **attrs)

    def _slice(self, body: Body, wanted: frozenset[Value]) -> _Slice:
        if (body, wanted) in self._slices:
            return self._slices[body, wanted]
        nodes, needed = [], set(wanted)
        for node in reversed(body.nodes):
            # The readers of a write need not use the writer's result, so every writer is kept.
            if needed.isdisjoint(node.outputs) and not node.written:
                continue
            if node.op in TRANSFERS:
                raise PopartError(
                    "The gradient of a `repeat`, a branch or a function with `recompute=True` "
                    f"computes its forward values again, but in {body} they depend on {node}, "
                    "which could then give other data. Load the data outside, and pass it in as "
                    "an input."
                )
            nodes.append(node)
            needed.update(self._site_operands(node, needed) if node.callees else node.inputs)
        return self._slices.setdefault((body, wanted), _Slice(nodes[::-1], needed))

    def _site_results(self, site: Node, needed: set[Value]) -> Positions:
        results = positions(site.outputs, needed)
        if site.op not in LOOPS:
            return results
        if site.op is REPEAT_WHILE:
            results |= {0}
        return self.carries_needed(site, results | {i for i in site.by_ref if i < site.carried})

    def _site_operands(self, site: Node, needed: set[Value]) -> list[Value]:
        results = self._site_results(site, needed)
        if site.op in LOOPS:
            operands = [site.inputs[i] for i in results if i < site.carried]
        else:
            operands = [] if site.op is CALL else [site.inputs[0]]
        for k, callee in enumerate(site.callees):
            arguments = bound_arguments(site, k)
            inputs = self.inputs_needed(callee, (callee.outputs[i] for i in results))
            operands += [arguments[i] for i in inputs]
        return operands

    def _copy(
        self, parent: BodyBuilder, body: Body, outputs: tuple[Value, ...], wanted: frozenset[Value]
    ) -> Body:
        """Return a copy of `body` with `outputs`, of which only the `wanted` are meaningful."""

        def build() -> Body:
            builder = BodyBuilder(self._edits, f"{body.name}_replay", parent.origin)
            nodes, needed = self._slice(body, wanted)
            copies = {value: builder.body.add_input(value.name, value) for value in body.inputs}

            def copy_of(value: Value) -> Value:
                if value.kind is Kind.CONSTANT and value not in copies:
                    assert value.data is not None
                    copies[value] = builder.body.add_constant(value.name, value.data)
                return copies.get(value) or builder.zeros(value.spec)

            for node in nodes:
                builder.origin = node.origin
                copy = self._copy_node(builder, node, tuple(map(copy_of, node.inputs)), needed)
                copies.update(zip(node.outputs, copy.outputs, strict=True))
            for before, node in itertools.pairwise(builder.body.nodes):
                node.after = (before,)
            return builder.finish([copy_of(value) for value in outputs])

        return self._edits.remember(self._copies, (body, outputs, wanted), build)

    def _copy_node(
        self, builder: BodyBuilder, node: Node, inputs: tuple[Value, ...], needed: set[Value]
    ) -> Node:
        results = self._site_results(node, needed)
        callees = tuple(
            self._copy(
                builder,
                callee,
                tuple(callee.outputs[: len(node.outputs)]),
                frozenset(callee.outputs[i] for i in results),
            )
            for callee in node.callees
        )
        printing = PRINTING_OPS.get(node.op)
        quiet = printing.silent if printing else without_callbacks(node)
        return edit.copy_node(builder.body, node, inputs, quiet, callees)
