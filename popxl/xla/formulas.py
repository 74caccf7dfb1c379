"""What an op does to infinities, as its steps show. Gradients and custom ops declare nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.ssa.ir import Function, Step, Temp, all_steps
from popxl.xla.primitives import BROADCAST, ELEMENTWISE, LITERAL, names
from popxl.xla.tracing import traced
from popxl.xla.types import temps_for

# The primitives that choose the greater or the lesser. An infinite bound does not get through.
_BOUNDING = names("clamp max min")
# Those whose results are finite, or are no larger than numbers that their operands held.
_HARMLESS = _BOUNDING + names(
    """abs bitcast_convert_type broadcast_in_dim ceil concatenate copy dynamic_slice
    dynamic_update_slice floor gather iota neg optimization_barrier pad reduce_max reduce_min
    reduce_window_max reshape rev scatter select_n sign slice sort split squeeze stop_gradient tanh
    transpose"""
)


class Formula:
    """What the results of a JAX function depend on, for some operands.

    Attributes:
        arithmetic: The steps that could make a NaN or an infinity, at any depth.
        floats: The operands that are floats, and that a result depends on.
    """

    def __init__(self, compute: Callable[..., Any], operands: Sequence[Array]) -> None:
        self.function = function = traced(compute, temps_for(operands))
        self._steps = [step for step in all_steps(function) if step.op is not LITERAL]
        self.arithmetic = [step for step in self._steps if not _is_harmless(step)]
        pairs = zip(function.params, operands, strict=True)
        self.floats = [x for param, x in pairs if function.users[param] and is_inexact(x)]

    def lines_up(self, result: Array | Temp) -> bool:
        """Whether each element of `result` comes from those that NumPy would broadcast to it."""
        return self._is_elementwise and all(_broadcasts_to(x, result) for x in self.floats)

    @functools.cached_property
    def _is_elementwise(self) -> bool:
        return all(map(_is_elementwise, self._steps))

    @functools.cached_property
    def spells_infinity(self) -> list[bool]:
        """Which results may hold an infinity that is written in the op, as in a mask."""
        return _written(self.function)


def is_inexact(x: Any) -> bool:
    """Whether an array, an abstract value or a temporary is of floats or of complex numbers."""
    dtype = x.dtype._native if isinstance(x, Temp) else getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def _is_harmless(step: Step) -> bool:
    return step.op in _HARMLESS or not any(map(is_inexact, step.outputs))


def _is_elementwise(step: Step) -> bool:
    if all(temp.nelms == 1 for temp in step.inputs):
        return True
    if step.op == BROADCAST:
        axes, rank = step.attrs["broadcast_dimensions"], len(step.attrs["shape"])
        return tuple(axes) == tuple(range(rank - len(axes), rank))
    return step.op in ELEMENTWISE


def _broadcasts_to(x: Array, result: Array | Temp) -> bool:
    sizes = zip(reversed(x.shape), reversed(result.shape), strict=False)
    return x.ndim <= len(result.shape) and all(size in (1, wanted) for size, wanted in sizes)


def _written(function: Function) -> list[bool]:
    found: set[Temp] = set()
    for step in function.steps:
        if step.op is LITERAL:
            is_written = (
                is_inexact(step.outputs[0]) and np.isinf(np.asarray(step.attrs["data"])).any()
            )
        else:
            is_inside = any(any(_written(inner)) for inner in step.functions)
            is_written = (
                is_inside or not found.isdisjoint(step.inputs)
            ) and step.op not in _BOUNDING
        if is_written:
            found.update(filter(is_inexact, step.outputs))
    return [temp in found for temp in function.results]
