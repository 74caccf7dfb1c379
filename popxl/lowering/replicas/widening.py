"""Running the steps of a half-precision sum in float32, so that it is rounded once, at its end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.op import Forward, Spec
from popxl.lowering.equations import Annotated, Equation, Evaluator, Operand
from popxl.lowering.fences import Fences
from popxl.lowering.replicas.linearity import HALVES, linear_in
from popxl.ssa.ir import primitive


@linear_in((0,))
@primitive
def convert(x: Array, *, dtype: dtypes.dtype) -> Array:
    """Return `x` in another type."""
    return x.astype(dtype._native)


def widened(x: Any) -> Any:
    """Return a dtype, or attributes that hold some, with float32 in place of the half types."""
    if isinstance(x, dict):
        return {name: widened(value) for name, value in x.items()}
    if isinstance(x, Spec):
        return x._replace(dtype=widened(x.dtype))
    if isinstance(x, Forward):
        attrs = tuple(widened(dict(x.attrs)).items())
        return replace(x, attrs=attrs, types=tuple(map(widened, x.types)))
    return dtypes.float32 if any(x is half for half in HALVES) else x


@dataclass(frozen=True, eq=False)
class _Rounded(Annotated):
    """A half-precision array, and the float32 one that it was rounded from."""

    exact: Array


def unrounded(function: Callable[..., Array], arrays: Sequence[Array]) -> Array | None:
    """Return the float32 sum of products that `function` rounds, or None if it is not found.

    The operands stay narrow, since hardware multiplies those many times faster.
    """
    closed = jax.make_jaxpr(function)(*arrays)
    (result,) = Evaluator(_RULES, Fences(None)).evaluate(closed, arrays)
    return result.exact if isinstance(result, _Rounded) else None


def is_half(dtype: Any) -> bool:
    """Whether an array's dtype is one of the half types."""
    return any(dtype == half._native for half in HALVES)


def _products(equation: Equation, lhs: Any, rhs: Any) -> Operand | None:
    rounded = equation.bind(lhs, rhs)
    if not is_half(rounded.dtype):
        return None
    return _Rounded(rounded, equation.bind(lhs, rhs, preferred_element_type=np.dtype(np.float32)))


def _roundings(equation: Equation, x: Any) -> Operand | None:
    exact = x.exact if isinstance(x, _Rounded) else x
    is_rounding = jnp.result_type(exact) == jnp.float32 and is_half(equation.params["new_dtype"])
    return _Rounded(equation.bind(x), exact) if is_rounding else None


def _linear_steps(equation: Equation, x: Any) -> Operand | None:
    return _Rounded(equation.bind(x), equation.bind(x.exact)) if isinstance(x, _Rounded) else None


_RULES: dict[str, Any] = {
    "dot_general": (_products,),
    "conv_general_dilated": (_products,),
    "convert_element_type": (_roundings,),
    **dict.fromkeys(
        ("transpose", "reshape", "squeeze", "rev", "slice", "reduce_sum"), (_linear_steps,)
    ),
}
