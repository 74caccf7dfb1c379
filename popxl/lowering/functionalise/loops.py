"""Loops as pure steps: `repeat`, `scan`, and `repeat_while`, on whose end replicas may disagree.

Replicas that must stay in step vote before each iteration, and all run it if any wants to. The
register `ACTIVE` says for whom it counts, as in a branch:

    while any(active & c):
        c, x = where(active & c, body(c, x), (c, x))

The loop's own state is keyed by position: `("next", i)` is what the next iteration is given, and
`("left", i)` is input `i` as the last iteration left it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl.core.ir import Node
from popxl.core.op import Spec
from popxl.lowering.functionalise import rounding
from popxl.lowering.functionalise.masks import select
from popxl.lowering.functionalise.scope import COUNTER, FLAG, Key, Register, Scope, full
from popxl.lowering.functionalise.sites import Callee, SiteResult, call
from popxl.lowering.functionalise.tables import read_row, write_row
from popxl.lowering.replicas.collectives import Group
from popxl.lowering.replicas.exchanges import ACROSS_DEVICES
from popxl.lowering.replicas.linearity import linear_in
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import LOOP, Temp, all_steps, internal_op

_RUNNING = "whether there is another iteration"
_INDEX = "the row that this iteration of a scan reads and writes"
_BALLOT = Spec((2,), dtypes.bool)


def repeat(
    scope: Scope,
    callee: Callee,
    arguments: Sequence[Temp],
    count: int,
    carried: int,
    by_ref: frozenset[int],
) -> SiteResult:
    """Run `callee` `count` times, feeding its first `carried` outputs to its first inputs."""
    if count == 0:
        return SiteResult(arguments[:carried], {})
    inner = scope.nested()
    _iterate(inner, callee, arguments, carried, by_ref, inner.write)
    return _loop(scope, inner, arguments, carried, by_ref, count, {})


def scan(scope: Scope, callee: Callee, arguments: Sequence[Temp], site: Node) -> SiteResult:
    """Like `repeat`, with an index that picks a row of each stack that is read or written."""
    count, carried, by_ref = site.attrs["count"], site.carried, site.by_ref
    stacks: dict[Key, Temp] = {
        ("stack", i): scope.emit(_empty_stack, spec=result.spec, out=result)
        for i, result in enumerate(site.outputs[carried:])
    }
    if count == 0:
        return SiteResult([*arguments[:carried], *stacks.values()], {})
    first, stride = (count - 1, -1) if site.attrs["reverse"] else (0, 1)
    inner = scope.nested()
    index = inner.read(_INDEX, COUNTER)
    rows = {
        i: inner.emit(read_row, inner.read(("next", i), arguments[i]), index, out=value)
        for i, value in enumerate(callee.body.inputs)
        if i in site.scanned
    }
    outputs = _iterate(inner, callee, arguments, carried, by_ref, inner.write, rows)
    for (key, stack), row in zip(stacks.items(), outputs[carried:], strict=False):
        inner.write(key, inner.emit(_stack_row, inner.read(key, stack), index, row, out=stack))
    inner.write(_INDEX, inner.emit(_advanced, index, by=stride, out=index))
    own = {_INDEX: full(scope, COUNTER, first), **stacks}
    return _loop(scope, inner, arguments, carried, by_ref, count, own, also=list(stacks))


def repeat_while(
    scope: Scope,
    callee: Callee,
    arguments: Sequence[Temp],
    carried: int,
    by_ref: frozenset[int],
    placement: Placement,
) -> SiteResult:
    """Like `repeat`, for as long as the first carried value is true."""
    # A collective that one device left out would hang the others.
    communicates = any(step.op in ACROSS_DEVICES for step in all_steps(callee.function))
    by_device = tuple(replica // placement.fold for replica in range(placement.replicas))
    may_idle = communicates or placement.fold > 1
    record = dict(zip(callee.reads, callee.function.params, strict=True)).get(Register.FAULT)

    def vote(within: Scope, condition: Temp) -> Temp:
        # After a fault the values are wrong, and the condition might never become false.
        records = [within.read(Register.FAULT, record)] if record else []
        ballot = within.emit(_ballot, _wants(within, condition), *records, out=_BALLOT)
        voters = Group.of(within, placement, None if communicates else by_device)
        return within.emit(_verdict, voters.reduce(ballot, "or"), out=FLAG)

    inner = scope.nested()
    inner.read(_RUNNING, FLAG)  # The step takes it from the first of the carried values.
    enclosing = inner.read(Register.ACTIVE, FLAG)
    active = _wants(inner, inner.read(("next", 0), arguments[0]))

    def write_if_active(key: Key, temp: Temp) -> None:
        inner.write(key, inner.emit(select, active, temp, inner.read(key, temp), out=temp))

    inner.write(Register.ACTIVE, active)
    _iterate(
        inner, callee, arguments, carried, by_ref, write_if_active if may_idle else inner.write
    )
    inner.write(Register.ACTIVE, enclosing)
    inner.write(_RUNNING, vote(inner, inner.current["next", 0]))

    count = rounding.take_count(scope) if Register.ROUNDINGS in callee.writes else None
    result = _loop(
        scope, inner, arguments, carried, by_ref, None, {_RUNNING: vote(scope, arguments[0])}
    )
    if count:
        rounding.leap_from(scope, count)
    return result


def _iterate(
    inner: Scope,
    callee: Callee,
    arguments: Sequence[Temp],
    carried: int,
    by_ref: frozenset[int],
    carry: Callable[[Key, Temp], None],
    rows: Mapping[int, Temp] = {},
) -> Sequence[Temp]:
    """Emit one iteration, with `rows` in place of some arguments, and return the outputs.

    `carry` writes the state that the callee's own masks do not cover.
    """
    given = [rows.get(i) or inner.read(("next", i), x) for i, x in enumerate(arguments)]
    outputs, changed = call(inner, callee, given)
    for i in sorted(by_ref):
        if i < carried:
            carry(("left", i), changed.get(i, given[i]))
        elif i in changed:
            inner.write(("next", i), changed[i])
    for i in range(carried):
        carry(("next", i), outputs[i])
    return outputs


def _loop(
    scope: Scope,
    inner: Scope,
    arguments: Sequence[Temp],
    carried: int,
    by_ref: frozenset[int],
    count: int | None,
    own: dict[Key, Temp],
    also: Sequence[Key] = (),
) -> SiteResult:
    """Emit the step that repeats `inner`.

    `own` has the first content of any further state. What `also` lists of it ends the outputs.
    """
    own = own | {
        (role, i): argument for i, argument in enumerate(arguments) for role in ("next", "left")
    }
    carries = inner.changed()
    keys = list(dict.fromkeys([*carries, *inner.params]))
    function = inner.close("repeat", keys, carries)
    inputs = [own[key] if key in own else scope.read(key, inner.params[key]) for key in keys]
    results = scope.emit_all(LOOP, inputs, function.results, {"count": count}, (function,))
    written = {}
    for key, result in zip(carries, results, strict=True):
        if key in own:
            written[key] = result
        else:
            scope.write(key, result)

    finals = {i: ("left" if i < carried else "next", i) for i in by_ref}
    return SiteResult(
        [*(written["next", i] for i in range(carried)), *(written[key] for key in also)],
        {i: written[key] for i, key in finals.items() if key in written},
    )


# Stacking is linear, so the all-reduce of a stack of gradients can move into the loop.
_stack_row = linear_in((0, 2))(replace(write_row, name="stack_row"))


@linear_in(())
@internal_op
def _empty_stack(*, spec: Spec) -> Array:
    return jnp.zeros(spec.shape, spec.dtype._native)


@internal_op
def _advanced(index: Array, *, by: int) -> Array:
    return index + by


def _wants(scope: Scope, condition: Temp) -> Temp:
    return scope.emit(_both, scope.read(Register.ACTIVE, FLAG), condition, out=FLAG)


@internal_op
def _both(active: Array, condition: Array) -> Array:
    return active & condition.reshape(())


@internal_op
def _ballot(wants: Array, record: Array | None = None) -> Array:
    return jnp.stack([wants, False if record is None else record[0] != 0])


@internal_op
def _verdict(ballot: Array) -> Array:
    anyone_wants, anyone_faulted = ballot
    return anyone_wants & ~anyone_faulted
