"""Finding the variables that a user names, and checking the data that is written into them."""

import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from popxl._base.host_data import as_array
from popxl._base.pages import owner_of
from popxl._build.conversion import require_held
from popxl.core.host_copy import HostCopy
from popxl.core.ir import Program, Weight
from popxl.tensor import Tensor, Variable
from popxl.utils import to_numpy

Fill = Callable[[HostCopy], object]


class _NotHeldError(TypeError, ValueError):
    """Data cannot be converted. For PopXL's writes that is a TypeError, and for `variable` not."""


def tensor_for(program: Program, key: Any) -> Any:
    """Return the tensor whose `id` is `key`, if that is a string, and otherwise `key`."""
    if not isinstance(key, str):
        return key
    for body in program.bodies.values():
        value = body.values.get(key.removeprefix(body.name and f"{body.name}/"))
        if value is not None and value.id == key:
            return Tensor._of(value)
    names = [value.name for value in program.weights]
    nearest = difflib.get_close_matches(key, names, n=5, cutoff=0)
    raise ValueError(f"The Ir has no tensor named {key!r}. The nearest variables are {nearest}.")


def fills_for(
    program: Program, tensors: Mapping[Any, Any], converts: bool = True
) -> dict[Weight, Fill]:
    """Return what writes its data into each of `tensors`, or raise if any does not fit."""
    arrays: dict[Variable, np.ndarray] = {}
    for key, data in tensors.items():
        t = tensor_for(program, key)
        if t in arrays:
            raise ValueError(f"Variable '{t.name}' is given twice, by its name and as itself.")
        arrays[t] = _checked(program, t, data, converts)
    # Data from `get_tensor_data` may be a view of a host copy that is overwritten before it.
    overwritten = {id(owner_of(t._weight.host)) for t in arrays}
    return {
        t._weight: functools.partial(
            _fill, data.copy() if id(owner_of(data)) in overwritten else data
        )
        for t, data in arrays.items()
    }


def fill_from(read: Callable[[], np.ndarray]) -> Fill:
    """Return a fill that reads its data only when it is due. That must be known to fit."""
    return lambda host: _fill(read(), host)


def _fill(data: np.ndarray, host: HostCopy) -> None:
    np.copyto(host.for_writing(), data)


def require_own(program: Program, t: Tensor) -> None:
    """Raise unless `t` belongs to `program`."""
    if t._value.body.program is not program:
        raise ValueError(f"'{t.name}' belongs to {t.ir._program}, but this Session runs {program}.")


def _checked(program: Program, t: Variable, data: Any, converts: bool) -> np.ndarray:
    if not isinstance(t, Variable):
        raise TypeError(
            f"Tensor {getattr(t, 'id', t)} is not of type Variable, so it cannot be written."
        )
    require_own(program, t)
    data = _in_dtype_of(t, data, converts)
    if data.shape != t.shape_on_host:
        raise ValueError(
            f"Variable '{t.name}' has shape {t.shape_on_host} on the host, but the data has "
            f"shape {data.shape}."
        )
    if t._weight.all_replicas and t.replica_grouping.group_size > 1:
        raise NotImplementedError(
            f"Variable '{t.name}' cannot be written, as its retrieval mode is 'all_replicas' "
            "and its groups have several members. Use 'one_per_group'."
        )
    if t._weight.host_copy.is_read_only:
        raise ValueError(
            f"Variable '{t.name}' is backed by a read-only np.memmap. Open it with mode 'r+'."
        )
    return data


def _in_dtype_of(t: Variable, data: Any, converts: bool) -> np.ndarray:
    array, wanted = as_array(data), t.dtype.as_numpy()
    if array.dtype == wanted:
        return array
    if t.dtype._is_float8 or not converts:
        scale = ", log2_scale=..." * t.dtype._is_float8
        raise TypeError(
            f"Variable '{t.name}' takes a NumPy array of dtype {t.dtype.name}, not {array.dtype}. "
            f"Convert it with `popxl.utils.to_numpy(data, variable.dtype{scale})`."
        )
    try:
        require_held(array, wanted, f"The data for variable '{t.name}'")
    except ValueError as error:
        raise _NotHeldError(error) from None
    return to_numpy(array, t.dtype)
