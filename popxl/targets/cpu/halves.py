"""Vector code for the primitives on half precision that XLA compiles badly.

| Primitive | XLA's own code | Here |
|---|---|---|
| arithmetic | may convert each element on its own, and rounds again for a fence | float32 |
| bfloat16 to integers | converts each element on its own | through float32 |
| `neg`, `abs` | widens, and rounds again | the sign bit |
| moving bfloat16, before jax 0.11 | widens whole arrays, or stores each element on its own | bits |
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel, with_primitive
from popxl.ops._shared.precision import widened
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.primitives import BROADCAST, CONVERT, SLICE, names

_SIGN = np.uint16(0x8000)


def disguised(x: Array) -> Array:
    """Return `x`, in which LLVM no longer sees a float16 to narrow the next operation back to.

    The fences hide the 0.
    """
    return lax.sub(x, np.zeros((), x.dtype))


def _in_float32(first: Array, *others: Array, primitive: Any, attrs: dict[str, Any]) -> Array:
    (result,) = primitive.bind(disguised(widened(first)), *map(widened, others), **attrs)
    return result.astype(attrs.get("out_dtype") or first.dtype)


def _to_integers(x: Array, *, new_dtype: np.dtype, **_: Any) -> Array:
    return disguised(widened(x)).astype(new_dtype)


def _is_bfloat16_to_integers(x: Array, *, new_dtype: np.dtype, **_: Any) -> bool:
    return x.dtype == jnp.bfloat16 and new_dtype.kind in "iu" and _is_half(x)


def _on_bits(x: Array, *, change: Callable[[Array], Array]) -> Array:
    return change(x.view(np.uint16)).view(x.dtype)


def _joined_as_bits(*operands: Array, primitive: Any, attrs: dict[str, Any]) -> Array:
    (bits,) = primitive.bind(*(x.view(np.uint16) for x in operands), **attrs)
    return bits.view(operands[0].dtype)


def _copied_as_bits(*operands: Array, primitive: Any, attrs: dict[str, Any]) -> list[Array]:
    """LLVM would move the bits as bfloat16 again, unless each seems to be changed."""
    results = primitive.bind(*(x.view(np.uint16) for x in operands), **attrs)
    zeros, shape = disguised(jnp.float32(0)).astype(np.uint16), results[0].shape
    if primitive == BROADCAST:  # Or it would change them before they are repeated.
        zeros &= sum(lax.broadcasted_iota(np.uint16, shape, axis) for axis in range(len(shape)))
    return [(bits ^ zeros).view(jnp.bfloat16) for bits in results]


def _if_returned(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    """Any other view is read where its operand lies."""
    if not any(
        rewriter.original.users[view] == [None] and view.nelms >= TUNING.large_array
        for view in step.outputs
    ):
        raise NoMatch("it is not stored as a large array of its own")
    return with_primitive(rewriter, step)


def _is_half(*operands: Array, **attrs: Any) -> bool:
    is_half = all(x.dtype in (jnp.float16, jnp.bfloat16) for x in operands)
    return is_half and max(x.size for x in operands) >= TUNING.large_array


def _is_emulated(x: Array, *others: Array, **attrs: Any) -> bool:
    return TUNING.xla_emulates_bfloat16 and x.dtype == jnp.bfloat16


def _is_large_and_emulated(*operands: Array, **attrs: Any) -> bool:
    return _is_emulated(*operands) and _is_half(*operands)


_NEG, _ABS, _CONCATENATE, _PAD, _SPLIT = names("neg abs concatenate pad split")
KERNELS = [
    Kernel(_NEG, functools.partial(_on_bits, change=lambda bits: bits ^ _SIGN), _is_half),
    Kernel(_ABS, functools.partial(_on_bits, change=lambda bits: bits & ~_SIGN), _is_half),
    *(
        Kernel(name, _in_float32, _is_half, with_primitive)
        for name in names("add ceil div exp floor log max min mul pow round rsqrt sqrt sub tanh")
    ),
    Kernel(CONVERT, _to_integers, _is_bfloat16_to_integers),
    Kernel(_CONCATENATE, _joined_as_bits, _is_large_and_emulated, with_primitive),
    Kernel(_PAD, _copied_as_bits, _is_large_and_emulated, with_primitive),
    *(
        Kernel(view, _copied_as_bits, _is_emulated, _if_returned)
        for view in (BROADCAST, SLICE, _SPLIT)
    ),
]
