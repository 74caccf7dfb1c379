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

A large product of bfloat16 or int8 is brought into the form that XLA's library takes, since XLA
would otherwise widen both operands. All this is for what the native product does not take.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import Rewriter
from popxl.targets.cpu.layouts import Order, Transposed
from popxl.targets.cpu.storing import stored
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.views import narrowest
from popxl.xla.primitives import BARRIER, DOT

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


class _Dot(NamedTuple):
    """All that is static about a product. Its operands are given as they are stored.

    Attributes:
        orders: The transposes that make the product's operands of those.
    """

    contracted: Any
    batch: Any
    options: dict[str, Any]
    orders: Sequence[Order]
    result: np.dtype

    def named(self, lhs: Array, rhs: Array) -> tuple[_Named, _Named]:
        """Return the stored operands, with the names of their axes."""
        free = itertools.count(len(self.batch[0]))

        def named(x: Array, side: int) -> _Named:
            names = {axis: ~i for i, axis in enumerate(self.contracted[side])}
            names |= {axis: i for i, axis in enumerate(self.batch[side])}
            axes = [names[axis] if axis in names else next(free) for axis in range(x.ndim)]
            return _Named(
                x, [name for _, name in sorted(zip(self.orders[side], axes, strict=True))]
            )

        return named(lhs, 0), named(rhs, 1)


def _as_stored(
    rewriter: Rewriter, step: Step, is_narrow: bool = False
) -> tuple[Sequence[Temp], dict[str, Any]]:
    operands = [narrowest(rewriter, x) if is_narrow else x for x in step.inputs]
    sources, orders = zip(*(Transposed.of(rewriter, x) for x in operands), strict=True)
    contracted, batch = step.attrs["dimension_numbers"]
    options = {key: step.attrs[key] for key in ("precision", "preferred_element_type")}
    return sources, {"dot": _Dot(contracted, batch, options, orders, step.outputs[0].dtype._native)}


def _matmul(lhs: Array, rhs: Array, *, dot: _Dot) -> Array:
    product = _with_few_rows(*dot.named(lhs, rhs), dot.options)
    if product is None and dot.result in (np.float32, np.float64):
        product = _summed_over_a_stack(*dot.named(lhs, rhs), dot.options)
    if product is not None:
        return product
    left, right = map(lax.transpose, (lhs, rhs), dot.orders)
    contracted, leading = dot.contracted, tuple(range(len(dot.contracted[0])))
    if leading and not dot.batch[0] and all(tuple(axes) == leading for axes in contracted):
        left, right = (lax.collapse(x, 0, len(leading)) for x in (left, right))
        contracted = (0,), (0,)
        if _is_worth_transposing(left, right):
            # Without the barrier, XLA would compute `left` again inside the transpose.
            left, contracted = stored(lax.optimization_barrier(left).T), ((1,), (0,))
    return lax.dot_general(left, right, (contracted, dot.batch), **dot.options)


def _is_worth_transposing(left: Array, right: Array) -> bool:
    """Whether `left.T @ right` gains more from XLA's library, which needs `left.T` stored."""
    if not (left.ndim == right.ndim == 2 and left.dtype == right.dtype == np.float32):
        return False
    return min(left.shape) > TUNING.several_rows and right.size >= TUNING.lopsided * left.size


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


def _with_few_rows(lhs: _Named, rhs: _Named, options: dict[str, Any]) -> Array | None:
    form = _Form.of(*sorted((lhs, rhs), key=lambda operand: operand.array.size))
    is_in_place = form.matrix_axes == form.matrix.axes
    if not (is_in_place and len(form.k) == 1 and form.n):
        return None
    if not 0 < form.height <= TUNING.few_rows:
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


def _is_for_the_library(lhs: Array, rhs: Array, *, dot: _Dot) -> bool:
    form = _Form.of(*dot.named(lhs, rhs))
    if lhs.dtype == jnp.int8:
        fits = dot.result.kind == "i" and (dot.result.itemsize <= 4 or form.depth <= _EXACT_DEPTH)
    else:
        fits = lhs.dtype == jnp.bfloat16 and dot.result in (lhs.dtype, np.float32)
    is_large = form.height * form.matrix.array.size >= TUNING.narrow_product
    return (
        fits
        and lhs.dtype == rhs.dtype
        and is_large
        and min(form.height, form.depth, form.width) > 1
    )


def _narrow_matmul(lhs: Array, rhs: Array, *, dot: _Dot) -> Array:
    return _Form.of(*dot.named(lhs, rhs)).multiplied(_by_library).astype(dot.result)


def _by_library(rows: Array, matrix: Array, is_transposed: bool) -> Array:
    """XLA decides early that the library will take a product, and so does not widen it.

    If it then merges a transpose into the product or drops an axis, the library may refuse, and the
    run fails. So the product has one stack axis at most, and barriers on all sides.
    """
    stack, wide = rows.shape[:-2], np.int32 if rows.dtype == np.int8 else np.float32
    merged = [size for size in [math.prod(stack)] if size > 1]
    lhs, rhs = (stored(x.reshape(*merged, *x.shape[-2:])) for x in (rows, matrix))
    first, leading = len(merged), range(len(merged))
    axes = ([first + 1], [first + is_transposed]), (leading, leading)
    result = lax.dot_general(lhs, rhs, axes, preferred_element_type=wide)
    return lax.optimization_barrier(result).reshape(*stack, *result.shape[-2:])


def _unless_stored(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    """A product with barriers on all sides is in the form that `_by_library` made safe."""
    readers = rewriter.original.users[step.outputs[0]]
    sides = [*map(rewriter.producer, step.inputs), *readers]
    is_safe = all(side and side.op == BARRIER for side in sides)
    return step.inputs, {"primitive": step.op, "attrs": step.attrs, "is_safe": is_safe}


def _may_not_run(lhs: Any, rhs: Any, *, primitive: Any, attrs: Any, is_safe: bool) -> bool:
    is_widened = attrs["preferred_element_type"] not in (None, lhs.dtype)
    return lhs.dtype == rhs.dtype == jnp.bfloat16 and is_widened and not is_safe


def _widened_matmul(*operands: Array, primitive: Any, attrs: Any, is_safe: bool) -> Array:
    """XLA accepts products of bfloat16 into float32 that it then cannot run."""
    return primitive.bind(*(x.astype(attrs["preferred_element_type"]) for x in operands), **attrs)


KERNELS: list[Kernel] = [
    Kernel(DOT, _narrow_matmul, _is_for_the_library, functools.partial(_as_stored, is_narrow=True)),
    Kernel(DOT, _matmul, reads=_as_stored),
    Kernel(DOT, _widened_matmul, _may_not_run, _unless_stored, is_required=True),
]
