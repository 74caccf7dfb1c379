"""What `t[key]` means."""

from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array, is_torch_tensor
from popxl._build.emit import check_operands
from popxl.ops.comparison import where
from popxl.ops.gather import gather
from popxl.ops.shape import emit_reshape
from popxl.ops.slice import emit_slice
from popxl.tensor import Tensor, constant


def subscript(t: Tensor, key: Any) -> Tensor:
    """Return a copy of `t[key]`."""
    check_operands(t=t)
    if isinstance(key, tuple):
        return _basic(t, key)
    if isinstance(key, slice) or _is_int(key):
        return _basic(t, (key,))
    if isinstance(key, list | range | np.ndarray) or is_torch_tensor(key):
        key = as_array(key)
        if key.dtype.kind == "i" and t.rank:
            key = key + t.shape[0] * ((key < 0) & (key >= np.int64(-t.shape[0])))
        key = constant(key)
    if isinstance(key, Tensor) and key.dtype is dtypes.bool:
        return where(key, t, constant(0.0, t.dtype))
    if isinstance(key, Tensor) and key.dtype.is_int:
        return gather(t, key)
    raise TypeError(
        f"Cannot index '{t.name}' with {key!r}. Use an int, a slice, a tuple of those, or a "
        "Tensor, array or list of integers or booleans."
    )


def _is_int(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _one_for_each_axis(t: Tensor, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `key` with full slices in place of its ellipsis, or else at its end."""
    for part in key:
        if not (part is None or part is ... or isinstance(part, slice) or _is_int(part)):
            raise TypeError(
                f"A tuple that indexes '{t.name}' holds ints, slices, None and `...`, not "
                f"{part!r}. Use `ops.gather` to index one axis by several integers."
            )
    missing = t.rank - sum(part is not None and part is not ... for part in key)
    if missing < 0 or key.count(...) > 1:
        raise IndexError(f"{key} has too many indices, or ellipses, for {t._value}.")
    at = key.index(...) if ... in key else len(key)
    return key[:at] + (slice(None),) * missing + key[at + 1 :]


def _basic(t: Tensor, key: tuple[Any, ...]) -> Tensor:
    """NumPy's basic indexing: a slice, and then a reshape if axes come or go."""
    key = _one_for_each_axis(t, key)
    slices = {}
    for axis, part in enumerate(part for part in key if part is not None):
        size = t.shape[axis]
        if not isinstance(part, slice):
            if not -size <= part < size:
                raise IndexError(f"Index {part} is out of range for axis {axis} of {t._value}.")
            part = slice(int(part), int(part) + 1 or None)
        slices[axis] = part
    sliced = emit_slice(t, slices)
    sizes = iter(sliced.shape)
    shape = [(part, 1 if part is None else next(sizes)) for part in key]
    kept = tuple(size for part, size in shape if not _is_int(part))
    return sliced if kept == sliced.shape else emit_reshape(sliced, kept)
