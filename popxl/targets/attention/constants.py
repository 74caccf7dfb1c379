"""The values of temporaries that depend on nothing but constants, such as masks and scales."""

from collections import defaultdict

import jax.numpy as jnp
import numpy as np

from popxl.core.op import Op
from popxl.lowering.computation import tracing_settings
from popxl.lowering.target import Target
from popxl.ops import activations, arithmetic, comparison, creation, shape, unary
from popxl.ops.cast import _cast
from popxl.ssa.ir import BRANCH, CALL, CONSTANT, Function, Step, Temp, all_steps

# These ops have no effects, and take one pass over their operands.
_CHEAP = {
    _cast,
    *(
        op
        for family in (activations, arithmetic, comparison, creation, shape, unary)
        for op in vars(family).values()
        if isinstance(op, Op)
    ),
}
_DEEPEST = 32


class Constants:
    """Evaluates temporaries of a program on demand, also those that are passed into functions."""

    def __init__(self, main: Function) -> None:
        self._producers: dict[Temp, Step] = {}
        # What a parameter is given, or a call returns. None stands for what a loop carries.
        self._sources: dict[Temp, list[Temp | None]] = defaultdict(list)
        self._known: dict[Temp, np.ndarray | None] = {}
        # The layers of a model each compute the same mask, but here that is done once.
        self._computed: dict[object, np.ndarray | None] = {}
        for step in all_steps(main):
            self._producers.update(dict.fromkeys(step.outputs, step))
            for callee in step.functions:
                arguments = step.inputs[len(step.inputs) - len(callee.params) :]
                carried = 0 if step.op in (CALL, BRANCH) else len(step.outputs)
                for i, (param, argument) in enumerate(zip(callee.params, arguments, strict=True)):
                    self._sources[param].append(None if i < carried else argument)
                if step.op is CALL:
                    for output, result in zip(step.outputs, callee.results, strict=True):
                        self._sources[output].append(result)

    def of(self, temp: Temp, depth: int = 0) -> np.ndarray | None:
        """Return the value of `temp`, or None if it is not known to be constant."""
        if temp not in self._known and depth < _DEEPEST:
            self._known[temp] = self._evaluate(temp, depth + 1)
        return self._known.get(temp)

    def number(self, temp: Temp) -> float | None:
        """Return the number that every element of `temp` is, if there is one."""
        data = self.of(temp)
        is_uniform = data is not None and data.size and (data == data.flat[0]).all()
        return float(data.flat[0]) if data is not None and is_uniform else None

    def are_equal(self, first: Temp, second: Temp) -> bool:
        """Whether two temporaries are known to hold the same."""
        if first is second:
            return True
        return _are_equal(self.of(first), self.of(second))

    def _evaluate(self, temp: Temp, depth: int) -> np.ndarray | None:
        if sources := self._sources.get(temp):
            first, *others = (self.of(source, depth) if source else None for source in sources)
            return first if all(_are_equal(first, other) for other in others) else None
        step = self._producers.get(temp)
        if step is not None and step.op is CONSTANT:
            data = step.attrs["value"].data
            return self._computed.setdefault(id(data), data.view(temp.dtype._native))
        if step is None or step.op not in _CHEAP or len(step.outputs) > 1:
            return None
        operands = []
        for operand in step.inputs:
            operands.append(self.of(operand, depth))
            if operands[-1] is None:
                return None
        key = step.op, repr(step.attrs), *map(id, operands)
        if key not in self._computed:
            with tracing_settings(Target("constants")):
                result = step.op.compute(*map(jnp.asarray, operands), **step.attrs)
            # What an overflow of float16 gives depends on the Session.
            may_saturate = result.dtype == np.float16 and np.isinf(result).any()
            is_known = not may_saturate or any(np.isinf(np.asarray(x)).any() for x in operands)
            self._computed[key] = np.asarray(result) if is_known else None
        return self._computed[key]


def _are_equal(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return False
    return first is second or (first.dtype == second.dtype and np.array_equal(first, second))
