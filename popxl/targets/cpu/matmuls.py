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

from popxl.lowering.equations import Equation, Operand, plain
from popxl.targets.cpu.layouts import Product, Transposed

_FEW = 16
_CONTRACTED = -1


class _Named(NamedTuple):
    """An operand whose axes are named by their place in the result, or `_CONTRACTED`."""

    array: Array
    axes: list[int]

    def arranged(self, axes: Sequence[int]) -> Array:
        """Return the array with its axes in that order, and of size 1 for those that it lacks."""
        ordered = self.array.transpose([self.axes.index(a) for a in axes if a in self.axes])
        return jnp.expand_dims(ordered, [i for i, a in enumerate(axes) if a not in self.axes])


def matmuls(equation: Equation, lhs: Operand, rhs: Operand) -> Operand:
    """The rule for `dot_general`."""
    contracted, batch = equation.params["dimension_numbers"]
    options = {key: equation.params[key] for key in ("precision", "preferred_element_type")}
    product = _product(lhs, rhs, contracted, batch, options)
    columns = plain(lhs).ndim - len(contracted[0])
    order = *range(len(batch[0])), *range(columns, product.ndim), *range(len(batch[0]), columns)
    return Product(
        product, order, lambda: _product(rhs, lhs, contracted[::-1], batch[::-1], options)
    )


def _product(
    lhs: Operand, rhs: Operand, contracted: Any, batch: Any, options: dict[str, Any]
) -> Array:
    if len(contracted[0]) == 1:
        product = _with_few_rows(lhs, rhs, contracted, batch, options)
        if product is not None:
            return product
    left, right, leading = plain(lhs), plain(rhs), tuple(range(len(contracted[0])))
    if leading and not batch[0] and all(tuple(axes) == leading for axes in contracted):
        left, right = (lax.collapse(x, 0, len(leading)) for x in (left, right))
        contracted = (0,), (0,)
    return lax.dot_general(left, right, (contracted, batch), **options)


def _with_few_rows(
    lhs: Operand, rhs: Operand, contracted: Any, batch: Any, options: dict[str, Any]
) -> Array | None:
    free = iter(range(len(batch[0]), plain(lhs).ndim + plain(rhs).ndim))
    operands = []
    for x, (depth,), paired in zip((lhs, rhs), contracted, batch, strict=True):
        names = {depth: _CONTRACTED} | {axis: i for i, axis in enumerate(paired)}
        axes = [names[a] if a in names else next(free) for a in range(plain(x).ndim)]
        operands.append(_as_stored(x, axes))

    rows, matrix = sorted(operands, key=lambda operand: operand.array.size)
    sizes = zip(rows.axes, rows.array.shape, strict=True)
    own = {axis: size for axis, size in sorted(sizes) if axis not in matrix.axes}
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


def _as_stored(operand: Operand, axes: Sequence[int]) -> _Named:
    """Return the array that `operand` is a transpose of, given the names of the operand's axes."""
    if not isinstance(operand, Transposed):
        return _Named(plain(operand), list(axes))
    by_source_axis = sorted(zip(operand.permutation, axes, strict=True))
    return _Named(operand.source, [name for _, name in by_source_axis])
