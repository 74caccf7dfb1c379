"""Laying host arrays out for replicas: one shard, or one copy, for each item of a first axis.

The functions take arrays, torch tensors, lists and numbers. They keep the dtype and never change
their input. Results are new arrays unless a docstring says that they may be views.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from popxl._base.host_data import as_array, is_torch_tensor

__all__ = [
    "handle_negative_axis",
    "pad_axis",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "tensor_parallel_output",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]


def _array(x: Any) -> np.ndarray:
    return as_array(x) if is_torch_tensor(x) else np.asarray(x)


def handle_negative_axis(x: Any, axis: int) -> int:
    """Return an axis of `x` as a number from 0."""
    shape = tuple(np.shape(x))
    if not -len(shape) <= axis < len(shape):
        raise IndexError(f"Axis {axis} is out of range for an array of shape {shape}.")
    return operator.index(axis) % len(shape)


def _split(x: Any, n: int, axis: int) -> list[np.ndarray]:
    x = _array(x)
    if n < 1 or x.shape[handle_negative_axis(x, axis)] % n:
        raise ValueError(
            f"Axis {axis} of an array of shape {x.shape} cannot be cut into {n} equal blocks. "
            "Pad it first, with `pad_axis`."
        )
    return np.split(x, n, axis)


def shard(x: Any, n: int, axis: int) -> np.ndarray:
    """Cut `x` into `n` equal blocks along `axis`, and stack them on a new first axis."""
    return np.stack(_split(x, n, axis))


def unshard(x: Any, axis: int) -> np.ndarray:
    """Undo `shard`: join the items of the first axis along `axis` of the result."""
    return np.concatenate(list(_array(x)), axis)


def unshard_arrays(xs: Iterable[Any], axis: int) -> np.ndarray:
    """Like `unshard`, for a list of shards that each still have a first axis of size 1."""
    shards = [_array(x) for x in xs]
    if len({x.ndim for x in shards}) != 1 or any(x.shape[:1] != (1,) for x in shards):
        raise ValueError(
            "The shards must have the same rank and a first axis of size 1, but their shapes are "
            f"{[x.shape for x in shards]}."
        )
    return np.concatenate([x[0] for x in shards], axis)


def repeat(x: Any, n: int, axis: int = 0) -> np.ndarray:
    """Stack `n` copies of `x` on a new axis, at position `axis` of the result."""
    return np.expand_dims(_array(x), axis).repeat(n, axis)


def repeat_axis(x: Any, n: int, axis: int = 0) -> np.ndarray:
    """Put `n` copies of the whole of `x` end to end along an existing axis."""
    return np.concatenate([_array(x)] * n, axis)


def split2D(x: Any, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[np.ndarray]]:
    """Cut `x` into `n_1` blocks along `axis_1`, and each into `n_2` views along `axis_2`."""
    return [_split(block, n_2, axis_2) for block in _split(x, n_1, axis_1)]


def shard2D(x: Any, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """Stack the blocks of `split2D` on one new first axis: block (i, j) is item `i * n_2 + j`."""
    return np.stack([block for row in split2D(x, n_1, n_2, axis_1, axis_2) for block in row])


def unshard2D(x: Any, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """Undo `shard2D`. The axes are those of the result."""
    x = _array(x)
    if x.shape[:1] != (n_1 * n_2,):
        raise AssertionError(
            f"The first axis must hold {n_1} x {n_2} blocks, but the array has shape {x.shape}."
        )
    return np.concatenate([unshard(row, axis_2) for row in np.split(x, n_1)], axis_1)


def repeat_shard(
    x: Any,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: Literal["contiguous", "strided"] = "contiguous",
) -> np.ndarray:
    """Return `n_repeats` copies of each of `n_shards` shards, on one new first axis.

    With two of each, `"contiguous"` gives the shards 0, 1, 0, 1, and `"strided"` gives 0, 0, 1, 1.
    """
    if sharded_tensor not in ("contiguous", "strided"):
        raise ValueError(f'`sharded_tensor` is "contiguous" or "strided", not {sharded_tensor!r}.')
    shards = shard(x, n_shards, shard_axis)
    if sharded_tensor == "strided":
        return shards.repeat(n_repeats, 0)
    return repeat_axis(shards, n_repeats)


def pad_axis(x: Any, n: int, axis: int, value: Any = 0) -> np.ndarray:
    """Append `value` along `axis` until that has length `n`."""
    x = _array(x)
    axis = handle_negative_axis(x, axis)
    if x.shape[axis] > n:
        raise AssertionError(f"Axis {axis} of shape {x.shape} is already longer than {n}.")
    padding = np.full((*x.shape[:axis], n - x.shape[axis], *x.shape[axis + 1 :]), value, x.dtype)
    return np.concatenate([x, padding], axis)


def squeeze_safe(x: Any, axis: int | Iterable[int] | None = None) -> np.ndarray:
    """Return a view without those of the given axes (by default, all) that have size 1."""
    x = _array(x)
    if axis is None:
        return x.squeeze()
    axes = {handle_negative_axis(x, a) for a in (axis if isinstance(axis, Iterable) else [axis])}
    return x.squeeze(tuple(a for a in axes if x.shape[a] == 1))


def tensor_parallel_input(
    input_data: Any,
    tp: int,
    rf: int,
    repeat_fn: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> np.ndarray:
    """Lay items out as `(transfers, rf, *item)`, so that each run of `tp` replicas shares one.

    Either of the two leading axes is dropped if it has size 1, as `Session.run` wants.

    Args:
        input_data: The items, along the first axis.
        tp: The number of neighbouring replicas that work on one item.
        rf: The number of replicas.
        repeat_fn: Called as `repeat_fn(data, i)` to make what member `i` of each run gets. `data`
            has shape `(items, 1, *item)` and may be changed. The result has that shape too.
    """
    data, runs = _array(input_data), _runs(tp, rf)
    if not data.ndim or len(data) % runs:
        raise ValueError(
            f"Data of shape {data.shape} does not fill whole transfers: {rf} replicas in runs of "
            f"{tp} take {runs} items of its first axis at a time."
        )
    column = data[:, np.newaxis]
    members = [_array(repeat_fn(column.copy(), i)) if repeat_fn else column for i in range(tp)]
    laid_out = np.concatenate(members, 1).reshape(len(data) // runs, rf, *data.shape[1:])
    return squeeze_safe(laid_out, (0, 1))


def tensor_parallel_output(
    output_data: Any,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Sequence[int],
    tp_identical: bool = True,
    true_num_host_transfers: int | None = None,
) -> np.ndarray:
    """Undo `tensor_parallel_input`: return `(items, *data_shape)`, perhaps as a view.

    Args:
        output_data: What a run returned for one stream.
        num_host_transfers: That of the Ir.
        tp: The number of neighbouring replicas that work on one item.
        rf: The number of replicas.
        data_shape: The stream's shape.
        tp_identical: Whether to keep only the first member of each run. Otherwise the result is
            `(items, tp, *data_shape)`.
        true_num_host_transfers: How many of the transfers to keep. By default, all.
    """
    data, runs = _array(output_data), _runs(tp, rf)
    shape = (num_host_transfers, runs, tp, *data_shape)
    if data.size != math.prod(shape):
        raise ValueError(
            f"Data of shape {data.shape} is not {num_host_transfers} transfers of shape "
            f"{tuple(data_shape)} from each of {rf} replicas."
        )
    kept = data.reshape(shape)[:true_num_host_transfers]
    items = kept.reshape(len(kept) * runs, tp, *data_shape)
    return items[:, 0] if tp_identical else items


def _runs(tp: int, rf: int) -> int:
    if not 1 <= tp <= rf or rf % tp:
        raise ValueError(f"`tp` is {tp}, but must divide the number of replicas, `rf`, of {rf}.")
    return rf // tp
