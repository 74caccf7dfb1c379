"""Shape rules and checks that several ops share.

Messages start in lower case, because the op's name is put before them.
"""

from collections.abc import Callable
from typing import Any

from popxl import dtypes
from popxl.core.ir import Value
from popxl.core.op import Shape, Spec
from popxl.errors import PopartError


def same_as_input(t: Value, *others: Value, **attrs: Any) -> Value:
    """The result has the type of the first operand."""
    return t


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """Return the shape that NumPy broadcasts `shapes` to, or None if there is none."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        left, right = ((1,) * (rank - len(s)) + s for s in (result, shape))
        if any(a != b and 1 not in (a, b) for a, b in zip(left, right, strict=True)):
            return None
        result = tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))
    return result


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with `size` as the length of `axis`, which is not negative."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast(dtype: dtypes.dtype, *operands: Value) -> Spec:
    """Return the type of an elementwise result, which is a shard if an operand is."""
    shape = broadcast_shapes(*[value.shape for value in operands])
    if shape is None:
        raise PopartError(f"the shapes of {listed(*operands)} do not broadcast.")
    meta_shapes = {value.meta_shape for value in operands if value.meta_shape}
    if len(meta_shapes) > 1:
        raise PopartError(f"{listed(*operands)} are shards of different shapes, {meta_shapes}.")
    return Spec(shape, dtype, meta_shapes.pop() if meta_shapes else ())


def elementwise(*operands: Value, **attrs: Any) -> Spec:
    """The operands share a dtype, which the result keeps, and their shapes broadcast."""
    require_same_dtype(*operands)
    return broadcast(operands[0].dtype, *operands)


def listed(*operands: Value) -> str:
    """Describe tensors for an error message."""
    return " and ".join(map(repr, operands))


def resolve_axis(axis: int, rank: int, t: Value) -> int:
    """Return `axis`, which may count from the end, as one of `range(rank)`."""
    if not -rank <= axis < rank:
        raise PopartError(f"axis {axis} is out of range for {t}.")
    return axis % rank


def require_same_dtype(*operands: Value, **attrs: Any) -> None:
    """PopXL promotes no types."""
    for value in operands[1:]:
        if value.dtype is not operands[0].dtype:
            raise PopartError(
                f"{listed(operands[0], value)} have different dtypes. Convert one with `ops.cast`."
            )


def require_dtypes(accepts: Callable[[dtypes.dtype], bool], what: str) -> Callable[..., None]:
    """Return a check that every operand has a dtype that `accepts`, described as `what`."""

    def check(*operands: Value, **attrs: Any) -> None:
        for value in operands:
            if value.dtype._is_float8:
                raise PopartError(
                    f"{value} is float8. Convert it with `ops.pow2scale_cast_from_fp8`."
                )
            if not accepts(value.dtype):
                raise PopartError(f"{value} is not {what}. Convert it with `ops.cast`.")

    return check


require_no_float8 = require_dtypes(lambda dtype: True, "")
require_numbers = require_dtypes(lambda dtype: dtype is not dtypes.bool, "numeric")
require_ints = require_dtypes(lambda dtype: dtype.is_int, "of an integer type")
require_floats = require_dtypes(lambda dtype: dtype.is_floating_point, "of a floating-point type")
require_inexact = require_dtypes(
    lambda dtype: dtype.is_floating_point or dtype.is_complex, "of a floating-point type"
)
require_reals = require_dtypes(
    lambda dtype: dtype.is_int or dtype.is_floating_point, "of an integer or floating-point type"
)
require_ordered = require_dtypes(lambda dtype: not dtype.is_complex, "of a type that has an order")


def require_combinable(t: Value, *others: Value) -> None:
    """`others` have the shape of `t`, and can be converted to its dtype to be added to it."""
    require_numbers(t)
    (require_numbers if t.dtype.is_complex else require_reals)(*others)
    for value in others:
        if value.shape != t.shape:
            raise PopartError(f"{listed(t, value)} must have the same shape: nothing is broadcast.")
