"""Matrix products in forms that read their operands where they lie.

XLA first brings every product into the form `(..., m, k) @ (..., k, n)`. With only a few rows,
transposing the matrix for that costs ten times the product, at every iteration of a loop. It
happens for `x @ w.T`, and for a stack of matrices, as folded replicas have. So the rows are
transposed and broadcast to suit the matrix instead:

    x @ w.T         becomes   (w @ x.T).T
    x @ stack       becomes   broadcast(x) @ stack

XLA also transposes to contract several axes, as a gradient that is summed over the fold does. So
those axes are first merged into one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_FEW = 16
_CONTRACTED, _SQUEEZED = -1, -2


class _Named(NamedTuple):
    """An operand whose axes are named by their place in the result, or `_CONTRACTED`."""

    array: Array
    axes: list[int]

    def arranged(self, axes: Sequence[int]) -> Array:
        """Return the array with its axes in that order, and of size 1 for those that it lacks."""
        ordered = self.array.transpose([self.axes.index(a) for a in axes if a in self.axes])
        return jnp.expand_dims(ordered, [i for i, a in enumerate(axes) if a not in self.axes])


def dot_general(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array | None:
    """Return the product, unless XLA would leave both operands where they lie anyway."""
    contracted, batch = dimension_numbers
    options = {key: params[key] for key in ("precision", "preferred_element_type")}
    if len(contracted[0]) == 1:
        return _with_few_rows(lhs, rhs, contracted, batch, options)
    leading = tuple(range(len(contracted[0])))
    if leading and not batch[0] and all(tuple(axes) == leading for axes in contracted):
        lhs, rhs = (lax.collapse(x, 0, len(leading)) for x in (lhs, rhs))
        return lax.dot_general(lhs, rhs, (((0,), (0,)), ((), ())), **options)
    return None


def _with_few_rows(
    lhs: Array, rhs: Array, contracted: Any, batch: Any, options: dict[str, Any]
) -> Array | None:
    free = iter(range(len(batch[0]), lhs.ndim + rhs.ndim))
    operands = []
    for x, (depth,), paired in zip((lhs, rhs), contracted, batch, strict=True):
        names = {depth: _CONTRACTED} | {axis: i for i, axis in enumerate(paired)}
        operands.append(_Named(x, [names[a] if a in names else next(free) for a in range(x.ndim)]))

    rows, matrix = sorted(operands, key=lambda operand: operand.array.size)
    matrix = _as_stored(matrix)
    sizes = zip(rows.axes, rows.array.shape, strict=True)
    own = {axis: size for axis, size in sizes if axis not in matrix.axes}
    count = math.prod(own.values())
    stack, last_two = matrix.axes[:-2], matrix.axes[-2:]
    columns = [a for a in last_two if a not in rows.axes]
    if not columns or _CONTRACTED not in last_two or not 0 < count <= _FEW:
        return None
    if count > 1 and set(stack) <= set(rows.axes):
        return None  # For several rows, XLA goes wrong only with a stack that they lack.

    stack_shape = matrix.array.shape[:-2]
    few = rows.arranged([*stack, *own, _CONTRACTED])
    few = few.reshape(*few.shape[: len(stack)], count, few.shape[-1])
    few = jnp.broadcast_to(few, (*stack_shape, *few.shape[-2:]))
    leading = tuple(range(len(stack)))
    standard = ((len(stack) + 1,), (len(stack),)), (leading, leading)
    if last_two[0] == _CONTRACTED:
        product = lax.dot_general(few, matrix.array, standard, **options)
    else:
        product = lax.dot_general(matrix.array, few.mT, standard, **options).mT
    product = product.reshape(*stack_shape, *own.values(), product.shape[-1])
    return _Named(product, [*stack, *own, *columns]).arranged(range(product.ndim))


def _as_stored(operand: _Named) -> _Named:
    """Undo the transposes that made `operand`. A tracer knows the equation that it came from."""
    equation = getattr(operand.array, "parent", None)
    if equation is None or equation.primitive not in (lax.transpose_p, lax.squeeze_p):
        return operand
    source = equation.in_tracers[0]
    if equation.primitive is lax.transpose_p:
        places = sorted(zip(equation.params["permutation"], operand.axes, strict=True))
        return _as_stored(_Named(source, [name for _, name in places]))

    # `jnp.matmul` squeezes out a batch axis of size 1, which hides the transpose before it.
    names, gone = iter(operand.axes), equation.params["dimensions"]
    axes = [_SQUEEZED if i in gone else next(names) for i in range(source.ndim)]
    array, axes = _as_stored(_Named(source, axes))
    units = [i for i, name in enumerate(axes) if name == _SQUEEZED]
    return _Named(array.squeeze(units), [name for name in axes if name != _SQUEEZED])
