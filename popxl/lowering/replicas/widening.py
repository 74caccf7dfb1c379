"""Running the steps of a half-precision sum in float32, so that it is rounded once, at its end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from popxl import dtypes
from popxl.core.op import Forward, Spec
from popxl.lowering.replicas.linearity import HALVES, linear_in
from popxl.ssa.ir import Builder, Temp, internal_op
from popxl.xla.emit import emit
from popxl.xla.primitives import CONVERT, PRODUCTS, names
from popxl.xla.tracing import traced
from popxl.xla.types import temps_for


@linear_in((0,))
@internal_op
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


_LINEAR = names("transpose reshape squeeze rev slice reduce_sum")


def unrounded(function: Callable[..., Array], arrays: Sequence[Array]) -> Array | None:
    """Return the float32 sum of products that `function` rounds, or None if it is not found.

    The operands stay narrow, since hardware multiplies those many times faster.
    """
    plain = traced(function, temps_for(arrays))
    builder = Builder(list(plain.steps))

    def exact(temp: Temp) -> Temp | None:
        if (step := plain.producers.get(temp)) is None or temp.dtype not in HALVES:
            return None
        wide = Temp(temp.shape, dtypes.float32)
        if step.op in PRODUCTS:
            attrs = step.attrs | {"preferred_element_type": np.dtype(np.float32)}
            return builder.emit(step.op, *step.inputs, out=wide, **attrs)
        if step.op == CONVERT:
            (source,) = step.inputs
            return source if source.dtype is dtypes.float32 else exact(source)
        inner = exact(step.inputs[0]) if step.op in _LINEAR else None
        return inner and builder.emit(step.op, inner, out=wide, **step.attrs)

    if (result := exact(plain.results[0])) is None:
        return None
    return emit(builder.finish(plain.name, plain.params, [result]), *arrays)[0]


def is_half(dtype: Any) -> bool:
    """Whether an array's dtype is one of the half types."""
    return any(dtype == half._native for half in HALVES)
