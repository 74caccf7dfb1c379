"""What an op does to infinities, as its jaxpr shows. Gradients and custom ops declare nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from popxl.lowering.equations import WRAPPERS, nested_equations


def primitive_names(text: str) -> frozenset[str]:
    """Return the words of `text`."""
    return frozenset(text.split())


# The JAX primitives that choose the greater or the lesser. An infinite bound does not get through.
_BOUNDING = primitive_names("clamp max min")
# Those whose results are finite, or are no larger than numbers that their operands held.
_HARMLESS = _BOUNDING | primitive_names(
    """abs bitcast_convert_type broadcast_in_dim ceil concatenate copy dynamic_slice
    dynamic_update_slice floor gather iota neg optimization_barrier pad reduce_max reduce_min
    reduce_window_max reshape rev scatter select_n sign slice sort split squeeze stop_gradient tanh
    transpose"""
)
_ELEMENTWISE = _BOUNDING | primitive_names(
    """abs add add_any and ceil convert_element_type copy cos div eq erf exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt mul ne neg not or pow rem round rsqrt select_n
    sign sin sqrt square sub tanh"""
)


class Formula:
    """The part of a jaxpr that its results depend on.

    Attributes:
        arithmetic: The equations that could make a NaN or an infinity, at any depth.
    """

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self._closed, live = closed, []
        self._needed = set(_variables(closed.jaxpr.outvars))
        for equation in reversed(closed.jaxpr.eqns):
            if not self._needed.isdisjoint(equation.outvars):
                self._needed.update(_variables(equation.invars))
                live.append(equation)
        self._equations = [e for e in nested_equations(live) if e.primitive.name not in WRAPPERS]
        self.arithmetic = [e for e in self._equations if not _is_harmless(e)]

    def floats_read(self, operands: Sequence[Array]) -> list[Array]:
        """Return those of `operands` that are floats, and that a result depends on."""
        pairs = zip(self._closed.jaxpr.invars, operands, strict=True)
        return [x for variable, x in pairs if variable in self._needed and is_inexact(x)]

    def lines_up(self, operands: Sequence[Array], result: Array) -> bool:
        """Whether each element of `result` comes from those that NumPy would broadcast to it."""
        return self._is_elementwise and all(_broadcasts_to(x, result) for x in operands)

    @functools.cached_property
    def _is_elementwise(self) -> bool:
        return all(map(_is_elementwise, self._equations))

    @functools.cached_property
    def spells_infinity(self) -> list[bool]:
        """Which results may hold an infinity that is written in the op, as in a mask."""
        return _written(self._closed, [False] * len(self._closed.in_avals))


def is_inexact(x: Any) -> bool:
    """Whether an array or an abstract value is of floats or of complex numbers."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_harmless(equation: core.JaxprEqn) -> bool:
    gives_floats = any(is_inexact(variable.aval) for variable in equation.outvars)
    return equation.primitive.name in _HARMLESS or not gives_floats


def _is_elementwise(equation: core.JaxprEqn) -> bool:
    if all(getattr(v.aval, "size", 1) == 1 for v in equation.invars):
        return True
    if equation.primitive.name == "broadcast_in_dim":
        axes, rank = equation.params["broadcast_dimensions"], len(equation.params["shape"])
        return tuple(axes) == tuple(range(rank - len(axes), rank))
    return equation.primitive.name in _ELEMENTWISE


def _broadcasts_to(x: Array, result: Array) -> bool:
    sizes = zip(reversed(x.shape), reversed(result.shape), strict=False)
    return x.ndim <= result.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _written(closed: Any, operands: Sequence[bool]) -> list[bool]:
    """Return which results may hold an infinity that is spelled out in the op, as in a mask."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip(jaxpr.constvars, map(_has_infinity, constants), strict=False))
    known.update(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> bool:
        return _has_infinity(atom.val) if isinstance(atom, core.Literal) else known.get(atom, False)

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name in WRAPPERS:
            flags = _written(equation.params[WRAPPERS[name]], given)
        else:
            for inner in core.jaxprs_in_params(equation.params):
                given += _written(inner, [False] * len(inner.invars))
            flags = [any(given) and name not in _BOUNDING] * len(equation.outvars)
        for variable, flag in zip(equation.outvars, flags, strict=True):
            known[variable] = flag and is_inexact(variable.aval)
    return [read(atom) for atom in jaxpr.outvars]


def _has_infinity(constant: Any) -> bool:
    is_float = jnp.issubdtype(jnp.result_type(constant), jnp.inexact)
    return is_float and bool(np.isinf(np.asarray(constant)).any())
