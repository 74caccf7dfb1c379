"""What `t[key]` means: NumPy's indexing, except that a mask zeroes elements and removes none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array, is_torch_tensor
from popxl._build.emit import check_operands, emit
from popxl.ops.comparison import where
from popxl.ops.gather import _index, gather
from popxl.ops.shape import emit_reshape, transpose
from popxl.ops.slice import emit_slice
from popxl.tensor import Tensor, constant

_WHOLE = slice(None)


def subscript(t: Tensor, key: Any) -> Tensor:
    """Return a copy of `t[key]`."""
    check_operands(t=t)
    if isinstance(key, tuple):
        parts = tuple(_part_of_a_tuple(t, part) for part in key)
        return _advanced(t, parts) if any(map(_is_array, parts)) else _basic(t, parts)
    if isinstance(key, slice) or _is_int(key):
        return _basic(t, (key,))
    array = _as_array(key)
    if _kind(array) == "b":
        mask = array if isinstance(array, Tensor) else constant(array)
        return where(mask, t, constant(0.0, t.dtype))
    if _kind(array) in ("i", "u"):
        return gather(t, _indices(array, t.shape[0] if t.rank else 0))
    raise TypeError(
        f"Cannot index '{t.name}' with {key!r}. Use an int, a slice, a Tensor, array or list of "
        "integers or booleans, or a tuple."
    )


def _is_int(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _is_array(key: Any) -> bool:
    return isinstance(key, Tensor | np.ndarray)


def _as_array(key: Any) -> Any:
    """Return a sequence on the host as an array, and any other key as it is."""
    if isinstance(key, list | tuple | range):
        array = as_array(key)
        return array if array.size else array.astype(np.int32)
    return as_array(key) if isinstance(key, np.ndarray) or is_torch_tensor(key) else key


def _kind(key: Any) -> str | None:
    return dtypes.dtype.as_dtype(key.dtype).as_numpy().kind if _is_array(key) else None


def _indices(key: Tensor | np.ndarray, size: int) -> Tensor:
    """Only on the host does a negative index count from the end."""
    if isinstance(key, Tensor):
        return key
    if key.dtype.kind == "i":
        key = key + size * ((key < 0) & (key >= np.int64(-size)))
    return constant(key)


def _part_of_a_tuple(t: Tensor, given: Any) -> Any:
    part = _as_array(given)
    if part is None or part is ... or isinstance(part, slice) or _is_int(part):
        return part
    if _kind(part) in ("i", "u"):
        return part
    way_out = " To zero elements by a mask, use `ops.where`." * (_kind(part) == "b")
    raise TypeError(
        f"A tuple that indexes '{t.name}' holds ints, slices, None, `...`, and Tensors, arrays or "
        f"lists of integers, not {given!r}.{way_out}"
    )


def _one_for_each_axis(t: Tensor, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `key` with full slices in place of its ellipsis, or else at its end."""
    ellipses = [i for i, part in enumerate(key) if part is ...]
    missing = t.rank - sum(part is not None and part is not ... for part in key)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"{key} has too many indices, or ellipses, for {t._value}.")
    at = ellipses[0] if ellipses else len(key)
    return key[:at] + (_WHOLE,) * missing + key[at + 1 :]


def _advanced(t: Tensor, key: tuple[Any, ...]) -> Tensor:
    """NumPy's advanced indexing. The arrays broadcast to one block of axes.

    The block takes their place if they and the ints stand together, and otherwise comes first.
    """
    places = [i for i, part in enumerate(key) if _is_array(part) or _is_int(part)]
    key = _one_for_each_axis(t, key)
    basic = tuple(_WHOLE if _is_array(part) else part for part in key)
    if any(part != _WHOLE for part in basic):
        t = _basic(t, basic)
    by_axis = enumerate(part for part in key if not _is_int(part))
    arrays = {axis: _indices(part, t.shape[axis]) for axis, part in by_axis if _is_array(part)}
    first, *others = arrays
    wanted = first if places[-1] - places[0] < len(places) else 0
    if others:
        result, start = emit(_index, t, *arrays.values(), axes=tuple(arrays)), 0
    else:
        result, start = gather(t, arrays[first], first), first
    block = range(start, start + result.rank - t.rank + len(arrays))
    return result if start == wanted else _with_axes_at(result, block, wanted)


def _with_axes_at(t: Tensor, axes: Sequence[int], position: int) -> Tensor:
    others = [axis for axis in range(t.rank) if axis not in axes]
    return transpose(t, (*others[:position], *axes, *others[position:]))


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
    only_adds_axes = None in key and all(part == _WHOLE for part in slices.values())
    sliced = t if only_adds_axes else emit_slice(t, slices)
    sizes = iter(sliced.shape)
    shape = [(part, 1 if part is None else next(sizes)) for part in key]
    kept = tuple(size for part, size in shape if not _is_int(part))
    return sliced if kept == sliced.shape else emit_reshape(sliced, kept)
