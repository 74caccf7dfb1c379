"""Which part of a variable's host copy each replica holds."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from popxl.core.ir import Slot, Weight
from popxl.core.op import Shape

ContentOf = Callable[[int], np.ndarray]  # From a replica to what it holds.


def _location_shape(weight: Weight) -> Shape:
    return (
        weight.location.buffer.shape if isinstance(weight.location, Slot) else weight.location.shape
    )


def _groups(weight: Weight, replicas: int) -> Sequence[int]:
    return weight.assignment or (0,) * replicas


def _by_group(weight: Weight, data: np.ndarray) -> np.ndarray:
    rows = max(weight.assignment or (0,)) + 1
    return np.asarray(data).view(weight.value.dtype._native).reshape(rows, weight.value.nelms)


def _part(weight: Weight, row: np.ndarray, replica: int) -> np.ndarray:
    """Return the view of one group's flat `row` that `replica` holds. It may be short."""
    room = math.prod(_location_shape(weight))
    start = room * weight.pieces[replica] if weight.pieces else 0
    return row[start : start + room]


def content_for(weight: Weight, replica: int) -> np.ndarray:
    """Return what an upload gives `replica`. It is a view of the host copy where it can be."""
    shape = _location_shape(weight)
    group = weight.assignment[replica] if weight.assignment else 0
    part = _part(weight, _by_group(weight, weight.host_copy.latest)[group], replica)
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


def first_holders(weight: Weight, replicas: int, among: Collection[int] | None = None) -> list[int]:
    """Return the first replica that holds each part, or nothing if `among` lacks some part."""
    parts = list(zip(_groups(weight, replicas), weight.pieces or (0,) * replicas, strict=True))
    first: dict[tuple[int, int], int] = {}
    for replica in range(replicas) if among is None else among:
        first.setdefault(parts[replica], replica)
    return list(first.values()) if len(first) == len(set(parts)) else []


def absorb(weight: Weight, data: np.ndarray, content_of: ContentOf, sources: Sequence[int]) -> None:
    """Fill `data`, an array like the host copy, with the parts that the replicas `sources` hold."""
    rows = _by_group(weight, data)
    for replica in sources:
        group = weight.assignment[replica] if weight.assignment else 0
        _fill(_part(weight, rows[group], replica), content_of(replica))


def for_all_replicas(
    weight: Weight, data: np.ndarray, replicas: int, content_of: ContentOf | None = None
) -> np.ndarray:
    """Return a row for each replica: its own content if that is given, else its group's."""
    rows = _by_group(weight, data)[list(_groups(weight, replicas))]
    if content_of is not None and weight.pieces is None:
        for replica, row in enumerate(rows):
            _fill(_part(weight, row, replica), content_of(replica))
    shape = (replicas,) * (replicas > 1) + weight.value.shape
    return rows.view(weight.host.dtype).reshape(shape)


def _fill(part: np.ndarray, content: np.ndarray) -> None:
    part[:] = content.reshape(-1).view(part.dtype)[: len(part)]
