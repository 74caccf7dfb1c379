"""The invariants of the SSA form, which are checked after every pass."""

from collections.abc import Iterator, Sequence

from popxl import dtypes
from popxl.errors import PopartInternalError
from popxl.ssa.ir import (
    BRANCH,
    CALL,
    LOOP,
    AnyOp,
    Function,
    Primitive,
    Step,
    Temp,
    arguments_of,
    callees_first,
    varying_in,
    varying_outputs,
)
from popxl.ssa.listing import step_name, type_text

_FUNCTIONS: dict[AnyOp, int] = {CALL: 1, LOOP: 1, BRANCH: 2}


def verify(main: Function, after: str) -> None:
    """Raise PopartInternalError if a function is malformed. `after` names the pass to blame."""
    for function in callees_first(main):
        for problem in _problems(function):
            raise PopartInternalError(
                f"After the pass `{after}`, function '{function.name}' is malformed: {problem}. "
                "This is a bug in popxl. Set POPXL_DUMP_DIR to see the program after each pass."
            )


def _problems(function: Function) -> Iterator[str]:
    defined = set(function.params)
    if len(defined) < len(function.params):
        yield "a parameter is listed twice"
    for step in function.steps:
        if not defined.issuperset(step.inputs):
            yield f"{_describe(step)} reads a temporary that is not defined before it"
        if not defined.isdisjoint(step.outputs):
            yield f"{_describe(step)} assigns a temporary a second time"
        if isinstance(step.op, Primitive):
            if any(temp.varying for temp in step.inputs):
                yield f"{_describe(step)} reads a temporary that has not been expanded"
        elif step.functions or step.op in _FUNCTIONS:
            yield from (f"{_describe(step)} {problem}" for problem in _site_problems(step))
        elif varying_in(step.outputs) != varying_outputs(step, len(step.outputs)):
            yield f"the outputs of {_describe(step)} do not vary as its inputs imply"
        defined.update(step.outputs)
    if not defined.issuperset(function.results):
        yield "a result is not defined"


def _site_problems(step: Step) -> Iterator[str]:
    if len(step.functions) != _FUNCTIONS.get(step.op):
        yield f"has {len(step.functions)} functions"
    for callee in step.functions:
        yield from _mismatch(f"passes '{callee.name}'", arguments_of(step), callee.params)
        yield from _mismatch(f"takes from '{callee.name}'", step.outputs, callee.results)
        if step.op is LOOP:
            yield from _mismatch("carries", callee.results, callee.params[: len(callee.results)])
    if step.op is LOOP and step.attrs["count"] is None:
        yield from _mismatch("ends on", step.outputs[:1], [Temp((), dtypes.bool)])


def _mismatch(action: str, found: Sequence[Temp], wanted: Sequence[Temp]) -> Iterator[str]:
    def types(temps: Sequence[Temp]) -> list[object]:
        return [(temp.shape, temp.dtype, temp.varying) for temp in temps]

    if types(found) != types(wanted):
        yield f"{action} {[*map(type_text, found)]} in place of {[*map(type_text, wanted)]}"


def _describe(step: Step) -> str:
    return f"`{step_name(step)}`" + (f" (from {step.node})" if step.node else "")
