"""Calls, loops and branches as pure steps. Only what a callee touches is passed through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from popxl.core.ir import Body, Buffer, Value
from popxl.lowering.functionalise import rounding
from popxl.lowering.functionalise.scope import FLAG, Key, Register, Scope
from popxl.lowering.predication import predicate_sides
from popxl.ssa.ir import BRANCH, CALL, LOOP, Function, Temp, Typed


@dataclass(frozen=True)
class Callee:
    """A functionalised body. Its parameters are `reads`; its results `writes`, then its outputs."""

    body: Body
    function: Function
    reads: list[Key]
    writes: list[Key]


class SiteResult(NamedTuple):
    """A site's outputs, and the final content of the inputs that changed, by position."""

    outputs: Sequence[Temp]
    inputs: dict[int, Temp]


def call(scope: Scope, callee: Callee, arguments: Sequence[Temp]) -> SiteResult:
    """Run `callee` once."""
    function = callee.function
    positions: dict[Key, int] = {value: i for i, value in enumerate(callee.body.inputs)}
    inputs = [
        arguments[positions[key]] if key in positions else scope.read(key, param)
        for key, param in zip(callee.reads, function.params, strict=True)
    ]
    results = scope.emit_all(CALL, inputs, function.results, {}, (function,))
    changed = {}
    for key, result in zip(callee.writes, results, strict=False):
        if key in positions:
            changed[positions[key]] = result
        else:
            scope.write(key, result)
    return SiteResult(results[len(callee.writes) :], changed)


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

    # The loop's own state is keyed by position: ("next", i) is what the next iteration is given,
    # and ("left", i) is input i as the last iteration left it.
    inner = _inside(scope)
    given = [inner.read(("next", i), argument) for i, argument in enumerate(arguments)]
    outputs, changed = call(inner, callee, given)
    for i in sorted(by_ref):
        if i < carried:
            inner.write(("left", i), changed.get(i, given[i]))
        elif i in changed:
            inner.write(("next", i), changed[i])
    for i in range(carried):
        inner.write(("next", i), outputs[i])

    own: dict[Key, Temp] = {
        (role, i): argument for i, argument in enumerate(arguments) for role in ("next", "left")
    }
    carries = inner.changed()
    keys = list(dict.fromkeys([*carries, *inner.params]))
    function = _close(inner, "repeat", keys, carries)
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
        [written["next", i] for i in range(carried)],
        {i: written[key] for i, key in finals.items() if key in written},
    )


def conditional(
    scope: Scope,
    callees: Sequence[Callee],
    condition: Temp,
    arguments: Sequence[Sequence[Temp]],
    outputs: Sequence[Value],
) -> SiteResult:
    """Run the first of `callees` if `condition` holds, and otherwise the second."""
    rounds = any(Register.ROUNDINGS in callee.writes for callee in callees)
    count = rounding.take_count(scope) if rounds else None
    branches = [_inside(scope) for _ in callees]
    results = []
    for branch, callee, bound in zip(branches, callees, arguments, strict=True):
        # The two sides have different inputs, so the scope knows them by the caller's temporaries.
        given = [branch.read(argument, argument) for argument in bound]
        results.append(call(branch, callee, given).outputs[: len(outputs)])

    # Both functions get one signature: each passes on the state that only the other writes.
    types: dict[Key, Typed] = {Register.ACTIVE: FLAG, **branches[0].params, **branches[1].params}
    changed = dict.fromkeys(key for branch in branches for key in branch.changed())
    threaded = [key for key in changed if key is not Register.ROUNDINGS]
    keys = list(dict.fromkeys([Register.ACTIVE, *threaded, *types]))
    functions = []
    for branch, name, extra in zip(branches, ("then", "else"), results, strict=True):
        for key in keys:
            branch.read(key, types[key])
        functions.append(_close(branch, name, keys, threaded, extra))

    inputs = [key if isinstance(key, Temp) else scope.read(key, types[key]) for key in keys]

    def either(
        predicate: Temp, sides: Sequence[Function], operands: Sequence[Temp]
    ) -> Sequence[Temp]:
        attrs = {"threaded": len(threaded)}
        return scope.emit_all(BRANCH, [predicate, *operands], sides[0].results, attrs, (*sides,))

    after: Sequence[Temp]
    if any(isinstance(key, Buffer) for key in threaded):
        # XLA may copy a whole remote buffer that both sides of one branch use, so each side
        # gets a branch of its own.
        after = predicate_sides(
            scope,
            functions,
            [condition, *inputs],
            len(threaded),
            lambda sides, operands: either(operands[0], sides, operands),
        )
    else:
        after = either(condition, functions, inputs)
    for key, result in zip(threaded, after, strict=False):
        scope.write(key, result)
    if count:
        rounding.leap_from(scope, count)
    return SiteResult(after[len(threaded) :], {})


def _inside(scope: Scope) -> Scope:
    inner = Scope()
    inner.node = scope.node
    return inner


def _close(
    scope: Scope, name: str, reads: list[Key], writes: list[Key], outputs: Sequence[Temp] = ()
) -> Function:
    results = [*(scope.current[key] for key in writes), *outputs]
    return scope.finish(name, [scope.params[key] for key in reads], results)
