"""Whether two indices that different steps compute are certainly equal, or certainly not."""

from collections.abc import Hashable
from typing import NamedTuple

from popxl.ssa.ir import Function, Temp
from popxl.xla.primitives import ADD, BARRIER, CONVERT, ELEMENTWISE, VIEWS

# An index that takes more steps than this to compute equals only itself.
_DEPTH = 12


class Index(NamedTuple):
    """A formula plus a number."""

    formula: Hashable
    number: int = 0

    def differs_from(self, other: "Index") -> bool:
        """Whether the two are unequal on every replica."""
        return self.formula == other.formula and (self.number - other.number) % 2**32 != 0


def index_of(function: Function, x: Temp, depth: int = _DEPTH) -> Index:
    """Return a description of `x` that equals that of another only if their values do."""
    step, native = function.producers.get(x), x.dtype._native
    if step is None or not depth or native.kind not in "iu" or native.itemsize < 4:
        return Index(x)
    if not step.inputs and "data" in step.attrs and x.nelms == 1:
        return Index(None, int(step.attrs["data"].item()))
    if step.op == BARRIER:
        return index_of(function, step.inputs[step.outputs.index(x)], depth - 1)
    if step.op not in (*VIEWS, *ELEMENTWISE):
        return Index(x)
    first, *others = operands = [index_of(function, each, depth - 1) for each in step.inputs]
    if step.op == ADD and None in (first.formula, others[0].formula):
        return Index(first.formula or others[0].formula, first.number + others[0].number)
    if step.op in VIEWS and not others:
        return first._replace(formula=first.formula and (step.op, repr(step.attrs), first.formula))
    if step.op == CONVERT and first.formula is None:
        return first
    return Index((step.op, repr(step.attrs), *operands))
