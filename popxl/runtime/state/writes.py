"""Checking the data that a user writes into variables."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from popxl._build.conversion import require_held
from popxl.core.ir import Program, Weight
from popxl.tensor import Tensor, Variable

Fill = Callable[[np.ndarray], object]


def fills_for(program: Program, tensors: Mapping[Variable, Any]) -> dict[Weight, Fill]:
    """Return what writes its data into each of `tensors`, or raise if any does not fit."""
    arrays = {t: _checked(program, t, data) for t, data in tensors.items()}
    # Data from `get_tensor_data` may be a view of a host copy that is overwritten before it.
    overwritten = {id(_owner(t._weight.host)) for t in arrays}
    return {
        t._weight: functools.partial(
            np.copyto, src=data.copy() if id(_owner(data)) in overwritten else data
        )
        for t, data in arrays.items()
    }


def require_own(program: Program, t: Tensor) -> None:
    """Raise unless `t` belongs to `program`."""
    if t._value.body.program is not program:
        raise ValueError(f"'{t.name}' belongs to {t.ir}, but this Session runs {program.handle}.")


def _checked(program: Program, t: Variable, data: Any) -> np.ndarray:
    if not isinstance(t, Variable):
        raise TypeError(
            f"Tensor {getattr(t, 'id', t)} is not of type Variable, so it cannot be written."
        )
    require_own(program, t)
    wanted = t.dtype.as_numpy()
    if isinstance(data, numbers.Number | np.bool_) and not t.dtype._is_float8:
        require_held(np.array(data), wanted, f"The data for variable '{t.name}'")
        data = np.array(data).astype(wanted)
    if not isinstance(data, np.ndarray | np.generic) or data.dtype.newbyteorder("=") != wanted:
        found = f"{type(data).__name__} of {getattr(data, 'dtype', 'no dtype')}"
        raise TypeError(
            f"Variable '{t.name}' takes a NumPy array of dtype {t.dtype.name}, not a {found}. "
            "Convert it with `popxl.utils.to_numpy(data, variable.dtype)`."
        )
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
    if not t._weight.host.flags.writeable:
        raise ValueError(
            f"Variable '{t.name}' is backed by a read-only np.memmap. Open it with mode 'r+'."
        )
    return np.asarray(data)


def _owner(array: Any) -> Any:
    """Return the object whose memory `array` is a view of."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
