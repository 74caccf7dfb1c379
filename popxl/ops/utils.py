"""Helpers for functions that build ops."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from popxl import dtypes
from popxl.core.ipu_tags import check_same_ipu_tag
from popxl.ops.cast import cast
from popxl.tensor import Tensor, value_in

if TYPE_CHECKING:
    from popxl.graph import Graph


def _refuse_positional(args: tuple[object, ...]) -> None:
    if args:
        raise Exception("Pass the tensors by keyword, so that an error can name them.")


def check_in_graph(graph: Graph, *args: Tensor, **tensors: Tensor) -> None:
    """Raise TypeError for a keyword that is not a Tensor, and ValueError if not in `graph`."""
    _refuse_positional(args)
    for name, t in tensors.items():
        value_in(graph._body, name, t)


def check_tensor_ipu_and_tile_set(*args: Tensor, **tensors: Tensor) -> None:
    """Raise ValueError if two of the tensors are known to be on different IPUs or tile sets."""
    _refuse_positional(args)
    check_same_ipu_tag((name, t._value) for name, t in tensors.items())


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Return `t` itself if it has the dtype `data_type`, and else a cast of it."""
    return t if t.dtype is data_type else cast(t, data_type)


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """Return `axis` counted from the front. Its range is not checked."""
    return axis + t.rank if axis < 0 else axis


def convert_optional_float(v: float | None) -> float | None:
    """Return `v` as an op's attribute: a Python float, or None."""
    return None if v is None else float(v)


def convert_optional_int(v: int | None) -> int | None:
    """Return `v` as an op's attribute: a Python int, or None."""
    return None if v is None else operator.index(v)


def convert_optional_dtype(dt: dtypes.dtype | None) -> dtypes.dtype | None:
    """Return `dt` as an op's attribute: a popxl dtype, or None."""
    return None if dt is None else dtypes.dtype.as_dtype(dt)


def convert_optional_int64_list(v: Iterable[int] | None) -> tuple[int, ...] | None:
    """Return `v` as an op's attribute: a tuple of Python ints, or None."""
    return None if v is None else tuple(map(operator.index, v))
