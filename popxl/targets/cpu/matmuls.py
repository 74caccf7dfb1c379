"""Matrix products in forms that read their operands where they lie.

XLA first brings every product into the form `(..., m, k) @ (..., k, n)`. With only a few rows,
transposing the matrix for that costs ten times the product, at every iteration of a loop. It
happens for `x @ w.T`, and for a stack of matrices, as folded replicas have. So the rows are
transposed and broadcast to suit the matrix instead:

    x @ w.T         becomes   (w @ x.T).T
    x @ stack       becomes   broadcast(x) @ stack

XLA also transposes to contract several axes, as a gradient that is summed over the fold does. So
those axes are first merged into one. Where they lie apart, as when tensor replicas add up their
products, the outer one is summed afterwards. Such a gradient is `x.T @ g`, which XLA's library does
not take, so a small `x` is transposed for it.

A large product of narrow types is brought into that form here, and goes to `narrow_matmuls.py`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.equations import Equation, Operand, plain
from popxl.targets.cpu import narrow_matmuls
from popxl.targets.cpu.layouts import Product, Transposed, stored
from popxl.targets.cpu.narrow_types import Decoded, narrowest

_FEW = 16
# Up to this many rows, repacking a matrix of this many elements is a large part of a product.
_SEVERAL, _WORTH_STREAMING = 64, 1 << 16
# XLA shares the product of one row between threads only from this many elements of the matrix on.
_THREADED = 1 << 19
# The fused sums of `narrow_matmuls.py` are always shared out, and pay from this depth on.
_LONG_SUM = 256
# Transposing an operand pays only if the other is this many times as large.
_LOPSIDED = 3
_HALVES = np.dtype(jnp.float16), np.dtype(jnp.bfloat16)
# The fewest multiply-adds for which a product of narrow types is worth a kernel of its own.
_LARGE = 1 << 15
# The greatest depth at which no sum of int8 products can overflow an int32.
_EXACT_DEPTH = (1 << 17) - 1


class _Named(NamedTuple):
    """An operand whose axes are named by their place in the result. Contracted ones are below 0."""

    array: Array
    axes: list[int]

    def arranged(self, axes: Sequence[int]) -> Array:
        """Return the array with its axes in that order, and of size 1 for those that it lacks."""
        ordered = self.array.transpose([self.axes.index(a) for a in axes if a in self.axes])
        return jnp.expand_dims(ordered, [i for i, a in enumerate(axes) if a not in self.axes])

    def sizes(self, axes: Sequence[int]) -> list[int]:
        """Return the sizes of some of its axes."""
        return [self.array.shape[self.axes.index(axis)] for axis in axes]

    def beyond(self, other: "_Named") -> list[int]:
        """Return the axes that `other` lacks, in the order in which they are stored."""
        return [axis for axis in self.axes if axis not in other.axes]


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
    dtype = np.dtype(options["preferred_element_type"] or plain(lhs).dtype)
    product = _of_narrow_types(narrowest(lhs), narrowest(rhs), contracted, batch, dtype)
    if product is None:
        product = _with_few_rows(*_named(lhs, rhs, contracted, batch), options)
    if product is None and dtype in (np.float32, np.float64):
        product = _summed_over_a_stack(*_named(lhs, rhs, contracted, batch), options)
    if product is not None:
        return product
    left, right, leading = plain(lhs), plain(rhs), tuple(range(len(contracted[0])))
    if leading and not batch[0] and all(tuple(axes) == leading for axes in contracted):
        left, right = (lax.collapse(x, 0, len(leading)) for x in (left, right))
        contracted = (0,), (0,)
        if _is_worth_transposing(left, right):
            # Without the barrier, XLA would compute `left` again inside the transpose.
            left, contracted = stored(lax.optimization_barrier(left).T), ((1,), (0,))
    return lax.dot_general(left, right, (contracted, batch), **options)


def _is_worth_transposing(left: Array, right: Array) -> bool:
    """Whether `left.T @ right` gains more from XLA's library, which needs `left.T` stored."""
    if not (left.ndim == right.ndim == 2 and left.dtype == right.dtype == np.float32):
        return False
    return min(left.shape) > _SEVERAL and right.size >= _LOPSIDED * left.size


def _named(lhs: Operand, rhs: Operand, contracted: Any, batch: Any) -> tuple[_Named, _Named]:
    free = itertools.count(len(batch[0]))

    def named(x: Operand, summed: Sequence[int], paired: Sequence[int]) -> _Named:
        names = {axis: ~i for i, axis in enumerate(summed)}
        names |= {axis: i for i, axis in enumerate(paired)}
        return _as_stored(x, [names[a] if a in names else next(free) for a in range(plain(x).ndim)])

    return named(lhs, contracted[0], batch[0]), named(rhs, contracted[1], batch[1])


def _as_stored(operand: Operand, axes: Sequence[int]) -> _Named:
    """Return the array that `operand` is a transpose of, given the names of the operand's axes."""
    if not isinstance(operand, Transposed):
        return _Named(plain(operand), list(axes))
    by_source_axis = sorted(zip(operand.permutation, axes, strict=True))
    return _Named(operand.source, [name for _, name in by_source_axis])


class _Form(NamedTuple):
    """A product as `(stack..., m, k)` times `(stack..., k, n)`, or times `(stack..., n, k)`.

    Each of `m`, `k` and `n` stands for a list of axes. The rows may lack axes of the stack.
    """

    rows: _Named
    matrix: _Named
    stack: list[int]
    m: list[int]
    k: list[int]
    n: list[int]
    is_transposed: bool

    @classmethod
    def of(cls, rows: _Named, matrix: _Named) -> "_Form":
        """Return the form that leaves the matrix as it is stored, if any does."""
        own, k = matrix.beyond(rows), [axis for axis in matrix.axes if axis < 0]
        is_transposed = bool(k) and matrix.axes[-1] == k[-1]
        others = matrix.axes[: -len(k)] if is_transposed else matrix.axes
        n = [*itertools.takewhile(own.__contains__, reversed(others))][::-1] or own
        stack = [axis for axis in matrix.axes if axis not in k + n]
        return cls(rows, matrix, stack, sorted(rows.beyond(matrix)), k, n, is_transposed)

    @property
    def height(self) -> int:
        """The number of rows."""
        return math.prod(self.rows.sizes(self.m))

    @property
    def width(self) -> int:
        """The number of columns."""
        return math.prod(self.matrix.sizes(self.n))

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return math.prod(self.matrix.sizes(self.k))

    @property
    def matrix_axes(self) -> list[int]:
        """The order in which the matrix is needed."""
        return self.stack + (self.n + self.k if self.is_transposed else self.k + self.n)

    def multiplied(self, multiply: Callable[[Array, Array, bool], Array]) -> Array:
        """Return the product, given a function of the two operands and `is_transposed`."""
        stack, depth, width = self.matrix.sizes(self.stack), self.depth, self.width
        rows = self.rows.arranged(self.stack + self.m + self.k)
        rows = rows.reshape(*rows.shape[: len(stack)], self.height, depth)
        rows = jnp.broadcast_to(rows, (*stack, self.height, depth))
        last_two = (width, depth) if self.is_transposed else (depth, width)
        matrix = self.matrix.arranged(self.matrix_axes).reshape(*stack, *last_two)
        product = multiply(rows, matrix, self.is_transposed)
        product = product.reshape(stack + self.rows.sizes(self.m) + self.matrix.sizes(self.n))
        return _Named(product, self.stack + self.m + self.n).arranged(range(product.ndim))


def _streamed(rows: Array, matrix: Array, is_transposed: bool) -> Array:
    """Return `rows @ matrix.mT`. XLA's library repacks its right operand, so that is the rows."""
    # Storing both keeps XLA from merging the transposes into the product again.
    return stored(matrix @ stored(rows.mT)).mT


def _with_few_rows(lhs: _Named, rhs: _Named, options: dict[str, Any]) -> Array | None:
    form = _Form.of(*sorted((lhs, rhs), key=lambda operand: operand.array.size))
    is_in_place = form.matrix_axes == form.matrix.axes
    if not (is_in_place and len(form.k) == 1 and form.n):
        return None
    elements, wanted = form.depth * form.width, options["preferred_element_type"] or np.float32
    is_float32 = lhs.array.dtype == rhs.array.dtype == wanted == np.float32
    if is_float32 and form.is_transposed and elements >= _WORTH_STREAMING:
        if 1 < form.height <= _SEVERAL:
            return form.multiplied(_streamed)
        if form.height == 1 and elements < _THREADED and form.depth >= _LONG_SUM:
            return form.multiplied(narrow_matmuls.product)
    if not 0 < form.height <= _FEW:
        return None
    if form.height > 1 and set(form.matrix.axes[:-2]) <= set(form.rows.axes):
        return None  # For several rows, XLA goes wrong only with a stack that they lack.

    def multiply(rows: Array, matrix: Array, is_transposed: bool) -> Array:
        leading = range(len(form.stack))
        standard = ([rows.ndim - 1], [rows.ndim - 2]), (leading, leading)
        if is_transposed:
            return lax.dot_general(matrix, rows.mT, standard, **options).mT
        return lax.dot_general(rows, matrix, standard, **options)

    return form.multiplied(multiply)


def _summed_over_a_stack(lhs: _Named, rhs: _Named, options: dict[str, Any]) -> Array | None:
    """Multiply each pair in two stacks and add the products, if those are less to write."""
    summed = [axis for axis in lhs.axes if axis < 0]
    if len(summed) != 2:
        return None
    outer, inner = summed
    to_transpose = [x for x in (lhs, rhs) if x.axes.index(inner) != x.axes.index(outer) + 1]
    batch = [axis for axis in lhs.axes if axis >= 0 and axis in rhs.axes]
    stack, m, n = [outer, *batch], lhs.beyond(rhs), rhs.beyond(lhs)
    if math.prod(lhs.sizes(stack + m) + rhs.sizes(n)) >= sum(x.array.size for x in to_transpose):
        return None
    contracted, paired = (
        ([*map(lhs.axes.index, axes)], [*map(rhs.axes.index, axes)]) for axes in ([inner], stack)
    )
    products = lax.dot_general(lhs.array, rhs.array, (contracted, paired), **options)
    total = _Named(products.sum(0), batch + m + n)
    return total.arranged(sorted(total.axes))


def _of_narrow_types(
    lhs: Operand, rhs: Operand, contracted: Any, batch: Any, dtype: np.dtype
) -> Array | None:
    rows, matrix = sorted((plain(lhs), plain(rhs)), key=jnp.size)
    left, right = (x.source if isinstance(x, Decoded) else x for x in (lhs, rhs))
    form = _Form.of(*sorted(_named(left, right, contracted, batch), key=lambda x: x.array.size))
    if matrix.dtype == jnp.int8:
        is_exact = dtype.itemsize <= 4 or form.depth <= _EXACT_DEPTH
        fits = rows.dtype == jnp.int8 and dtype.kind == "i" and is_exact
    else:
        fits = matrix.dtype in _HALVES and {rows.dtype, dtype} <= {*_HALVES, np.dtype("float32")}
    if not fits or form.height * matrix.size < _LARGE or min(form.depth, form.width) < 2:
        return None
    if not narrow_matmuls.is_bound_by_memory(form.height, form.depth * form.width):
        # With the operands in this order, the result needs no transpose.
        form = _Form.of(*_named(lhs, rhs, contracted, batch))
        if not narrow_matmuls.is_in_library(rows, matrix) or form.width < 2:
            return None
    return form.multiplied(narrow_matmuls.product).astype(dtype)
