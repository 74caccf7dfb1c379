"""Taking tensors and numbers to float32, so that a chain of ops rounds only at its end."""

import popxl
from popxl import Tensor, ops
from popxl._build.emit import check_operands
from popxl.ops._shared.numbers import as_number


def converted(t: Tensor, dtype: popxl.dtype) -> Tensor:
    """Return `t` as `dtype`, adding no op if it has that type already."""
    return t if t.dtype is dtype else ops.cast(t, dtype)


def float32_scalar(name: str, value: float | Tensor) -> Tensor:
    """Return the argument `name`, a number or a tensor of one element, as a float32 scalar."""
    if not isinstance(value, Tensor):
        return popxl.constant(as_number(name, value), popxl.float32, name)
    check_operands(**{name: value})
    if value.nelms != 1:
        raise ValueError(f"`{name}` must be a number or a scalar tensor, but is {value._value}.")
    return converted(value.reshape(()) if value.rank else value, popxl.float32)
