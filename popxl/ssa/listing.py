"""Functions as text.

function main(%0: float32[2, 3], %1: float32[3] x8):
  %2: float32[2, 3] x8 = add(%0, %1)  # model.py:12
  return %2
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from popxl.core.display.listing import attribute_texts, origin_text, printable
from popxl.core.op import Op, display_name
from popxl.ssa.ir import Function, Step, Temp, callees_first


def listing(main: Function) -> str:
    """Return `main` and then every function below it."""
    names, taken = {}, Counter[str]()
    for function in reversed(callees_first(main)):
        # A pass may make several versions of one function.
        suffix = f".{taken[function.name]}" if taken[function.name] else ""
        names[function] = function.name + suffix
        taken[function.name] += 1
    return "\n".join(
        "".join(printable(line) + "\n" for line in _lines(function, names)) for function in names
    )


def step_name(step: Step) -> str:
    """Return what listings and messages call the op of `step`."""
    return display_name(step.op, step.attrs) if isinstance(step.op, Op) else step.op.name


def type_text(temp: Temp) -> str:
    """Return a type like `float32[2, 3] x8/2`, which varies over 8 replicas that are 2 apart."""
    axes = [f" x{a.size}" + f"/{a.stride}" * (a.stride > 1) for a in sorted(temp.varying)]
    return f"{temp.dtype.name}{list(temp.shape)}{''.join(axes)}"


def _lines(function: Function, names: dict[Function, str]) -> Iterator[str]:
    numbers: dict[Temp, int] = {}

    def defined(temps: Iterable[Temp]) -> str:
        return ", ".join(f"%{numbers.setdefault(t, len(numbers))}: {type_text(t)}" for t in temps)

    def used(temps: Iterable[Temp]) -> list[str]:
        # A broken function must still be shown, since that is when one wants to see it.
        return [f"%{numbers.get(temp, 'undefined')}" for temp in temps]

    yield f"function {names[function]}({defined(function.params)}):"
    for step in function.steps:
        arguments = [names[callee] for callee in step.functions] + used(step.inputs)
        arguments += attribute_texts(step.attrs.items())
        source = f"  # {origin_text(step.node)}" if step.node else ""
        yield f"  {defined(step.outputs)} = {step_name(step)}({', '.join(arguments)}){source}"
    yield f"  return {', '.join(used(function.results))}".rstrip()
