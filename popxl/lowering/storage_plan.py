"""Which arrays are stored as bits between runs, and which variables stay in their files.

A CPU patches a bfloat16 or float8 array in place only if it is stored as integers. Streams and
remote buffers always are, since they are only read and written by rows. XLA's library multiplies
only the real type, so a variable is stored as bits only if some root patches it.

That is a matter of the program's interface alone. Every pass over ops sees the real type.
"""

from collections.abc import Collection, Iterator

from popxl import dtypes
from popxl.core.ir import Program, Value
from popxl.lowering.functionalise.contents import PATCHES, write_back
from popxl.ssa.flow import reached
from popxl.ssa.ir import Function, Step, Temp

BITS = {
    dtypes.float8_143: dtypes.uint8,
    dtypes.float8_152: dtypes.uint8,
    dtypes.bfloat16: dtypes.uint16,
}
_LARGE, _FEW = 4096, 4


def mapped_variables(program: Program, written: Collection[object]) -> frozenset[Value]:
    """Return those that are files, or that are only read and are declared for a file to fill."""
    return frozenset(
        weight.location
        for weight in program.weights.values()
        if isinstance(weight.location, Value)
        and (
            weight.host_copy.is_file
            or (weight.host_copy.is_declared and weight.location not in written)
        )
    )


def fixed_variables(program: Program, written: Collection[object]) -> frozenset[Value]:
    """Return those that are only read. A tiny one is a setting, which the host may rewrite."""
    locations = (weight.location for weight in program.weights.values())
    return frozenset(
        x for x in locations if isinstance(x, Value) and x not in written and x.nelms > _FEW
    )


def patched_results(main: Function, count: int) -> list[bool]:
    """Return which of the first `count` results are large, of such a type, and patched."""
    flags = [temp.dtype in BITS and temp.nelms >= _LARGE for temp in main.results[:count]]
    found = reached(main, _passing) if any(flags) else set()
    return [flag and (main, i) in found for i, flag in enumerate(flags)]


def _passing(step: Step) -> Iterator[tuple[Temp | None, Temp]]:
    is_patch = PATCHES.get(step.op) is not None or (
        step.op is write_back and step.inputs[0].nelms < sum(whole.nelms for whole in step.outputs)
    )
    for result in step.outputs:
        if is_patch:
            yield None, result
        else:  # It may be a view of a patched array, a copy, or a choice between that and another.
            like = (x for x in step.inputs if (x.nelms, x.dtype) == (result.nelms, result.dtype))
            yield from ((x, result) for x in like)
