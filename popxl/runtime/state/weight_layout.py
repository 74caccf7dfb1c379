"""Which part of a variable's host copy each replica holds."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from popxl.core.ir import Slot, Weight
from popxl.core.op import Shape


def _home_shape(weight: Weight) -> Shape:
    return weight.home.buffer.shape if isinstance(weight.home, Slot) else weight.home.shape


def _groups(weight: Weight, replicas: int) -> Sequence[int]:
    return weight.assignment or (0,) * replicas


def _flat_rows(weight: Weight, data: np.ndarray, rows: int) -> np.ndarray:
    return np.asarray(data).view(weight.value.dtype._native).reshape(rows, weight.value.nelms)


def _by_group(weight: Weight) -> np.ndarray:
    return _flat_rows(weight, weight.host, max(weight.assignment or (0,)) + 1)


def _part(weight: Weight, row: np.ndarray, replica: int) -> np.ndarray:
    """Return the view of one group's flat `row` that `replica` holds. It may be short."""
    room = math.prod(_home_shape(weight))
    start = room * weight.pieces[replica] if weight.pieces else 0
    return row[start : start + room]


def content_for(weight: Weight, replica: int) -> np.ndarray:
    """Return what an upload gives `replica`. It is a view of the host copy where it can be."""
    shape = _home_shape(weight)
    group = weight.assignment[replica] if weight.assignment else 0
    part = _part(weight, _by_group(weight)[group], replica)
    if padding := math.prod(shape) - len(part):
        part = np.concatenate([part, np.zeros(padding, part.dtype)])
    return part.reshape(shape)


def stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Like `np.stack`, but return a view if the parts lie one after another in one array."""
    first = parts[0]
    are_in_a_row = first.base is not None and all(
        part.base is first.base
        and part.flags.c_contiguous
        and part.ctypes.data == first.ctypes.data + i * first.nbytes
        for i, part in enumerate(parts)
    )
    if not (are_in_a_row and first.size):
        return np.stack(parts)
    flat = first.reshape(-1).view(np.uint8)
    whole = np.lib.stride_tricks.as_strided(flat, (len(parts) * len(flat),), (1,))
    return whole.view(first.dtype).reshape(len(parts), *first.shape)


def absorb(weight: Weight, replicas: int, content_of: Callable[[int], np.ndarray]) -> None:
    """Fill the host copy, each part from the first replica that holds it."""
    rows, seen = _by_group(weight), set()
    for replica, group in enumerate(_groups(weight, replicas)):
        if (held := (group, weight.pieces and weight.pieces[replica])) not in seen:
            seen.add(held)
            _fill(_part(weight, rows[group], replica), content_of(replica))


def for_all_replicas(
    weight: Weight, replicas: int, content_of: Callable[[int], np.ndarray] | None = None
) -> np.ndarray:
    """Return a row for each replica: its own content if that is given, else its group's."""
    rows = _by_group(weight)[list(_groups(weight, replicas))]
    if content_of is not None and weight.pieces is None:
        for replica, row in enumerate(rows):
            _fill(_part(weight, row, replica), content_of(replica))
    shape = (replicas,) * (replicas > 1) + weight.value.shape
    return rows.view(weight.host.dtype).reshape(shape)


def _fill(part: np.ndarray, content: np.ndarray) -> None:
    part[:] = content.reshape(-1).view(part.dtype)[: len(part)]
