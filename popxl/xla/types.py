"""JAX's types as those of temporaries."""

from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import DTypeLike

from popxl import dtypes
from popxl.ssa.ir import Temp


class _ForeignType(dtypes.dtype):
    """What no tensor has: that of a key, a ref, an array in the host's memory, or a custom op's."""

    aval: Any


_FOREIGN_TYPES: dict[str, _ForeignType] = {}


def temp_for(aval: Any) -> Temp:
    """Return a new temporary for an abstract value. A weak type counts as its strong one."""
    is_array, native = type(aval) is ShapedArray, getattr(aval, "dtype", None)
    is_on_host = is_array and aval.memory_space is not jax.memory.Space.Device
    if is_array and not is_on_host and native in dtypes._BY_NUMPY:
        return Temp(tuple(aval.shape), dtypes._BY_NUMPY[native])
    name = f"{native}{' on the host' * is_on_host}" if is_array else str(aval)
    if name not in _FOREIGN_TYPES:
        new = object.__new__(_ForeignType)
        new._name, new._kind, new._native, new.aval = name, "V", native, aval  # type: ignore[assignment]
        _FOREIGN_TYPES.setdefault(name, new)
    return Temp(tuple(getattr(aval, "shape", ())), _FOREIGN_TYPES[name])


def aval_of(temp: Temp) -> Any:
    """Return the abstract value to trace `temp` as."""
    if not isinstance(temp.dtype, _ForeignType):
        return ShapedArray(temp.shape, temp.dtype._native)
    aval = temp.dtype.aval
    if type(aval) is not ShapedArray:
        return aval
    return ShapedArray(temp.shape, aval.dtype, memory_space=aval.memory_space)


def temps_for(arrays: Any) -> list[Temp]:
    """Return a new temporary for each of JAX's `arrays`."""
    return [temp_for(jax.typeof(x)) for x in arrays]


def reinterpreted(x: Array, dtype: DTypeLike) -> Array:
    """Return the bits of `x` as another type of the same width."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)
