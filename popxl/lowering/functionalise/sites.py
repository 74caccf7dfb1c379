"""Calls and branches as pure steps. Only what a callee touches is passed through it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from popxl.core.ir import Body, Value
from popxl.lowering.functionalise import rounding
from popxl.lowering.functionalise.scope import FLAG, Key, Register, Scope, full
from popxl.ssa.ir import BRANCH, CALL, Function, Temp, Typed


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


def conditional(
    scope: Scope,
    callees: Sequence[Callee],
    condition: Temp,
    arguments: Sequence[Sequence[Temp]],
    outputs: Sequence[Value],
) -> Sequence[Temp]:
    """Run the first of `callees` if `condition` holds, and otherwise the second."""
    sides, results = [scope.nested() for _ in callees], []
    for side, callee, bound in zip(sides, callees, arguments, strict=True):
        # The two sides have different inputs, so the scope knows them by the caller's temporaries.
        given = [side.read(argument, argument) for argument in bound]
        results.append(call(side, callee, given).outputs[: len(outputs)])
    own: dict[Key, Temp] = {argument: argument for bound in arguments for argument in bound}
    return _branch(scope, condition, sides, results, own)[0]


def call_if(
    scope: Scope,
    callee: Callee,
    condition: Temp,
    arguments: Sequence[Temp],
    outputs: Sequence[Value],
    by_ref: Collection[int],
) -> SiteResult:
    """Run `callee` if `condition` holds. Otherwise nothing changes, and the outputs are zeros."""
    taken, skipped = scope.nested(), scope.nested()
    result = call(taken, callee, [taken.read(i, argument) for i, argument in enumerate(arguments)])
    for i, content in result.inputs.items():
        if i in by_ref:
            taken.write(i, content)
    results = result.outputs[: len(outputs)], [full(skipped, output, 0) for output in outputs]
    own: dict[Key, Temp] = dict(enumerate(arguments))
    returned, written = _branch(scope, condition, (taken, skipped), results, own, is_one_way=True)
    return SiteResult(returned, {i: written[i] for i in by_ref if i in written})


def _branch(
    scope: Scope,
    condition: Temp,
    sides: Sequence[Scope],
    outputs: Sequence[Sequence[Temp]],
    own: Mapping[Key, Temp],
    is_one_way: bool = False,
) -> tuple[Sequence[Temp], dict[Key, Temp]]:
    """Emit the step that runs one of two `sides`, whose keys are those of `own` or of `scope`.

    Returns:
        The outputs of the side that ran, and the new content of what changed among `own`.
    """
    changed = dict.fromkeys(key for side in sides for key in side.changed())
    count = rounding.take_count(scope) if Register.ROUNDINGS in changed else None

    # Both functions get one signature: each passes on the state that only the other writes.
    types: dict[Key, Typed] = {Register.ACTIVE: FLAG, **sides[0].params, **sides[1].params}
    threaded = [key for key in changed if key is not Register.ROUNDINGS]
    keys = list(dict.fromkeys([Register.ACTIVE, *threaded, *types]))
    functions = []
    for side, name, extra in zip(sides, ("then", "else"), outputs, strict=True):
        for key in keys:
            side.read(key, types[key])
        functions.append(side.close(name, keys, threaded, extra))

    inputs = [own[key] if key in own else scope.read(key, types[key]) for key in keys]
    attrs = {"threaded": len(threaded), "is_one_way": is_one_way}
    after = scope.emit_all(BRANCH, [condition, *inputs], functions[0].results, attrs, (*functions,))
    written = {}
    for key, result in zip(threaded, after, strict=False):
        if key in own:
            written[key] = result
        else:
            scope.write(key, result)
    if count:
        rounding.leap_from(scope, count)
    return after[len(threaded) :], written
