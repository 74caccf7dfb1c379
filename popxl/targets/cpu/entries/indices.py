"""Whether two indices that different steps compute are certainly equal, or certainly not."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from popxl.ssa.ir import Function, Step, Temp
from popxl.xla.primitives import ADD, BARRIER, CONVERT, ELEMENTWISE, READS, VIEWS


class Index(NamedTuple):
    """A formula plus a number. The first temporary that has a formula stands for it."""

    formula: Temp | None
    number: int = 0

    def differs_from(self, other: "Index") -> bool:
        """Whether the two are unequal on every replica."""
        return self.formula is other.formula and (self.number - other.number) % 2**32 != 0


class Indices:
    """An `Index` for each temporary of a function. Two are equal only if their values are."""

    def __init__(self, function: Function) -> None:
        self._known: dict[Temp, Index] = {}
        self._formulas: dict[Hashable, Temp] = {}
        for step in function.steps:
            if step.op == BARRIER:
                self._known.update(zip(step.outputs, map(self.of, step.inputs), strict=True))
            elif len(step.outputs) == 1 and step.outputs[0].dtype._native.kind in "biu":
                self._known[step.outputs[0]] = self._result_of(step)

    def of(self, x: Temp) -> Index:
        """Return that of `x`."""
        return self._known.get(x, Index(x))

    def _result_of(self, step: Step) -> Index:
        (x,), native = step.outputs, step.outputs[0].dtype._native
        if not step.inputs and "data" in step.attrs and x.nelms == 1:
            return Index(None, int(step.attrs["data"].item()))
        if step.op not in (*VIEWS, *READS, *ELEMENTWISE):
            return Index(x)

        def formula(*operands: object) -> Temp:
            types = tuple((each.shape, each.dtype) for each in step.inputs)
            return self._formulas.setdefault((step.op, repr(step.attrs), types, operands), x)

        first, *others = operands = [*map(self.of, step.inputs)]
        if step.op in VIEWS and not others:
            return first._replace(formula=first.formula and formula(first.formula))
        if step.op == CONVERT and first.formula is None:
            return Index(None, int(np.array(first.number).astype(native)))
        # A narrower sum would wrap round sooner than `differs_from` expects.
        if step.op == ADD and native.itemsize >= 4 and None in (first.formula, others[0].formula):
            return Index(first.formula or others[0].formula, first.number + others[0].number)
        return Index(formula(*operands))
