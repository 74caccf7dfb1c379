"""Appending the gradients of a call, a conditional or a loop.

A call hands over what its gradient needs as extra outputs, and a scan as extra stacks. A branch or
a `repeat` cannot, so their gradients compute it again from the site's inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from popxl import dtypes
from popxl.core.builtins import CALL, CONDITIONAL, LOOPS, REPEAT, REPEAT_WHILE, SCAN, TRANSFERS
from popxl.core.ir import Body, Node, Value
from popxl.core.op import Spec
from popxl.errors import PopartError
from popxl.transforms.autodiff._builder import BodyBuilder
from popxl.transforms.autodiff._derivative import Derivative
from popxl.transforms.autodiff._flow import Positions, first_writer, positions
from popxl.transforms.autodiff._gradient_ops import read_row, write_row

if TYPE_CHECKING:
    from popxl.transforms.autodiff._differentiator import Differentiator

Terms = list[tuple[Value, Value]]


class SiteGradient:
    """The gradient of one site, given those of its results, for its `active` operands."""

    def __init__(
        self,
        differentiator: Differentiator,
        builder: BodyBuilder,
        site: Node,
        grads: Mapping[Value, Value],
        active: Collection[Value],
    ) -> None:
        self._differentiator = differentiator
        self._flow, self._replayer = differentiator.flow, differentiator.replayer
        self._builder, self._site, self._active = builder, site, active
        self._grads = {i: grads[value] for i, value in enumerate(site.outputs) if value in grads}

    def terms(self) -> Terms:
        """Append the gradient, and return each operand that it reaches with what it adds to it."""
        rules = {
            CALL: self._of_call,
            CONDITIONAL: self._of_conditional,
            REPEAT: self._of_repeat,
            REPEAT_WHILE: self._of_repeat_while,
            SCAN: self._of_scan,
        }
        return [(value, term) for value, term in rules[self._site.op]() if value in self._active]

    def _of_call(self) -> Terms:
        site, callee = self._site, self._site.callees[0]
        provided, required = self._demand(0)
        if not required:
            return []
        derivative = self._differentiator.for_call(callee, provided, required)
        in_parent = dict(zip(callee.outputs, site.outputs, strict=False))
        in_parent.update(zip(callee.inputs, site.inputs, strict=True))
        terms = derivative.call(self._builder, self._grads, in_parent)
        return [(site.inputs[i], term) for i, term in terms.items() if i in required]

    def _of_conditional(self) -> Terms:
        """Branch on the same condition. An input that only the other side uses gets zeros."""
        sides = self._builder.nested("then"), self._builder.nested("else")
        sums = [self._of_branch(side, k) for k, side in enumerate(sides)]
        reached = list(sums[0] | sums[1])
        branches = tuple(
            side.finish([found.get(value) or side.zeros(value.spec) for value in reached])
            for side, found in zip(sides, sums, strict=True)
        )
        operands = [self._site.inputs[0], *sides[0].captured, *sides[1].captured]
        terms = self._builder.add_site(
            CONDITIONAL, branches, operands, then_inputs=len(sides[0].captured)
        )
        return list(zip(reached, terms, strict=True))

    def _of_branch(self, side: BodyBuilder, k: int) -> dict[Value, Value]:
        sums: dict[Value, Value] = {}
        arguments = self._site.arguments(k)
        provided, required = self._demand(k)
        if required:
            derivative = self._differentiator.exactly(self._site.callees[k], provided, required)
            terms = self._call_afresh(side, derivative, self._grads, arguments.__getitem__)
            for i in sorted(required & terms.keys()):
                side.accumulate(sums, arguments[i], terms[i])
        return sums

    def _of_repeat(self) -> Terms:
        """Run the loop again to stack up its carries, then run one that goes through them back.

        That one carries the gradients of the carries, and the running sum of each other input's.
        """
        site, body, builder = self._site, self._site.callees[0], self._builder
        count, carried = site.attrs["count"], len(site.outputs)
        if count == 0:
            return [(site.inputs[i], grad) for i, grad in self._grads.items()]
        provided, required = self._demand(0)
        if not required:
            return []
        derivative = self._differentiator.exactly(body, provided, required)
        stacks = self._stack_carries(derivative)

        step = builder.nested("loop")
        last = builder.body.add_constant("iteration", np.array(count - 1, np.int32))
        index = step.body.add_input("iteration", last)
        state = {
            i: step.body.add_input(f"Gradient___{body.inputs[i].name}", body.inputs[i])
            for i in sorted(provided | required)
        }
        rows = {i: step.add(read_row, (stack, index), "row")[0] for i, stack in stacks.items()}
        terms = self._call_afresh(
            step, derivative, {i: state[i] for i in sorted(provided)}, self._argument(rows)
        )
        updated = [terms.get(i) or step.zeros(value.spec) for i, value in state.items()]
        updated = [
            term if i < carried else step.plus(state[i], term)
            for i, term in zip(state, updated, strict=True)
        ]
        initial = [self._grads.get(i) or builder.zeros(value.spec) for i, value in state.items()]
        totals = self._loop(step, [last, *initial], [_advanced(step, index, -1), *updated])[1:]
        return [(site.inputs[i], t) for i, t in zip(state, totals, strict=True) if i in required]

    def _of_repeat_while(self) -> Terms:
        passes_on = any(self._site.inputs[i] in self._active for i in self._grads)
        if passes_on or self._demand(0)[1]:
            raise PopartError(
                f"{self._site} cannot be differentiated, because its gradient would keep the "
                "values of every iteration, and their number is not known. Use `ops.repeat` with "
                "the largest count and an `ops.conditional` inside it, or `detach` the inputs."
            )
        return []

    def _of_scan(self) -> Terms:
        """Scan the other way, over the stacked gradients and what the forward scan has saved.

        That carries the gradients of the carries, and the running sum of each fixed input's.
        """
        site, body, builder = self._site, self._site.callees[0], self._builder
        if site.attrs["count"] == 0:
            return [(site.inputs[i], grad) for i, grad in self._grads.items() if i < site.carried]
        provided, required = self._demand(0)
        if not required:
            return []
        derivative = self._differentiator.exactly(body, provided, required)
        carries = sorted(i for i in provided | required if i < site.carried)
        scanned = sorted(i for i in required if i in site.scanned)
        fixed = sorted(i for i in required if i >= site.scanned.stop)

        step = builder.nested("scan")
        initial = [self._grads.get(i) or builder.zeros(site.inputs[i].spec) for i in carries]
        initial += [builder.zeros(_for_summing(site.inputs[i].spec)) for i in fixed]
        state = {
            i: step.body.add_input(f"Gradient___{body.inputs[i].name}", value)
            for i, value in zip(carries + fixed, initial, strict=True)
        }
        graded = {i: self._grads[i] for i in sorted(provided) if i >= site.carried}
        saved = self._stacks_of(derivative.saved)
        grads = {i: state[i] for i in carries if i in provided}
        grads |= {
            i: step.body.add_input(stack.name, body.outputs[i]) for i, stack in graded.items()
        }
        rows = {value: step.body.add_input(value.name, value) for value in saved}
        terms = self._call_afresh(step, derivative, grads, self._argument({}), rows)

        def term(i: int) -> Value:
            return terms.get(i) or step.zeros(body.inputs[i].spec)

        sums = [step.plus(state[i], step.cast(term(i), state[i].dtype)) for i in fixed]
        following = step.finish([*map(term, carries), *sums, *map(term, scanned)])
        stacks = [*graded.values(), *saved.values()]
        attrs = {"carried": len(state), "stacks": len(stacks), "reverse": not site.attrs["reverse"]}
        operands = [*initial, *stacks, *step.captured]
        totals = builder.add_site(SCAN, (following,), operands, **site.attrs | attrs)
        return [
            (site.inputs[i], builder.cast(total, site.inputs[i].dtype))
            for i, total in zip(carries + fixed + scanned, totals, strict=True)
            if i in required
        ]

    def _stacks_of(self, saved: Sequence[Value]) -> dict[Value, Value]:
        """Return a stack for each of `saved` that changes between the iterations of a scan."""
        site, body = self._site, self._site.callees[0]
        carries = [
            body.inputs[i] for i in range(site.carried) if body.outputs[i] is not body.inputs[i]
        ]
        given = {body.inputs[i]: site.inputs[i] for i in site.scanned}
        changing = _changing_with(body, [*carries, *given])
        wanted = [value for value in saved if value in changing]
        self._differentiator.edits.stack(body, [v for v in wanted if v not in given], site.carried)
        made = dict(zip(body.outputs[site.carried :], site.outputs[site.carried :], strict=True))
        return {value: given.get(value) or made[value] for value in wanted}

    def _stack_carries(self, derivative: Derivative) -> dict[int, Value]:
        """Return, for each changing input that `derivative` needs, its value in every iteration."""
        site, body, builder = self._site, self._site.callees[0], self._builder
        may_be_written = first_writer(body) is not None
        changing = {
            i
            for i in range(len(site.outputs))
            if may_be_written or body.outputs[i] is not body.inputs[i]
        }
        stacked = sorted(self._inputs_needed(derivative) & changing)
        if not stacked:
            return {}
        kept = sorted(self._replayer.carries_needed(site, frozenset(stacked)) & changing)

        step = builder.nested("stash")
        first = builder.body.add_constant("iteration", np.array(0, np.int32))
        empty = [
            builder.zeros(Spec((site.attrs["count"], *site.inputs[i].shape), site.inputs[i].dtype))
            for i in stacked
        ]
        index, *stacks = (step.body.add_input(value.name, value) for value in [first, *empty])
        state = {i: step.body.add_input(body.inputs[i].name, body.inputs[i]) for i in kept}
        filled = [
            step.add(write_row, (stack, index, state[i]), f"{state[i].name}_stack")[0]
            for i, stack in zip(stacked, stacks, strict=True)
        ]
        following = self._replayer.recompute(
            step, body, [body.outputs[i] for i in kept], self._argument(state)
        )
        results = self._loop(
            step,
            [first, *empty, *(site.inputs[i] for i in kept)],
            [_advanced(step, index, 1), *filled, *following],
        )
        return dict(zip(stacked, results[1:], strict=False))

    def _demand(self, k: int) -> tuple[Positions, Positions]:
        """Return the outputs and the inputs of callee `k` that a needed gradient passes between."""
        site, callee = self._site, self._site.callees[k]
        graded, active = frozenset(self._grads), positions(site.arguments(k), self._active)
        if site.op in LOOPS:
            graded = self._flow.around(site, graded, backward=True)
            active = self._flow.around(site, active, backward=False)
        required = active & self._flow.across(callee, graded, backward=True)
        return graded & self._flow.across(callee, required, backward=False), required

    def _inputs_needed(self, derivative: Derivative) -> Positions:
        body, saved = derivative.forward, set(derivative.saved)
        computed = saved.difference(body.inputs)
        direct = positions(body.inputs, saved)
        return direct | self._replayer.inputs_needed(body, computed) if computed else direct

    def _call_afresh(
        self,
        builder: BodyBuilder,
        derivative: Derivative,
        grads: Mapping[int, Value],
        argument: Callable[[int], Value],
        known: Mapping[Value, Value] = {},
    ) -> dict[int, Value]:
        """Call `derivative` on forward values that are `known`, or computed from the inputs."""
        body = derivative.forward
        saved = {body.inputs[i]: argument(i) for i in positions(body.inputs, {*derivative.saved})}
        saved |= known
        missing = [value for value in derivative.saved if value not in saved]
        computed = self._replayer.recompute(builder, body, missing, argument)
        return derivative.call(builder, grads, saved | dict(zip(missing, computed, strict=True)))

    def _argument(self, carries: Mapping[int, Value]) -> Callable[[int], Value]:
        return lambda i: carries.get(i, self._site.inputs[i])

    def _loop(
        self, step: BodyBuilder, initial: Sequence[Value], following: Sequence[Value]
    ) -> tuple[Value, ...]:
        body, count = step.finish(following), self._site.attrs["count"]
        return self._builder.add_site(REPEAT, (body,), [*initial, *step.captured], count=count)


def _for_summing(spec: Spec) -> Spec:
    is_half = spec.dtype in (dtypes.float16, dtypes.bfloat16)
    return spec._replace(dtype=dtypes.float32) if is_half else spec


def _changing_with(body: Body, inputs: Iterable[Value]) -> set[Value]:
    """Return the values of `body` that depend on these inputs, or on a transfer."""
    found = set(inputs)
    for node in body.nodes:
        if node.op is CALL and not first_writer(callee := node.callees[0]):
            inside = _changing_with(
                callee, (callee.inputs[i] for i in positions(node.inputs, found))
            )
            found.update(node.outputs[i] for i in positions(node.returned[0], inside))
        elif node.callees or node.op in TRANSFERS or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _advanced(step: BodyBuilder, index: Value, by: int) -> Value:
    return step.plus(step.body.add_constant("stride", np.array(by, np.int32)), index)
