"""The type of a tensor, without the tensor."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from popxl import dtypes
from popxl.core.op import Shape, Spec


class TensorSpec(Mapping[str, Any]):
    """A shape, dtype and meta shape. It stands in for a tensor in `Ir.create_graph`.

    It is a mapping, so `graph_input(**spec)` and `ops.init(**spec)` work.
    """

    def __init__(self, shape: Shape, dtype: dtypes.dtype, meta_shape: Shape = ()) -> None:
        self.shape, self.dtype, self.meta_shape = shape, dtype, meta_shape

    def to_dict(self) -> dict[str, Any]:
        """Return the three fields by name."""
        return {"shape": self.shape, "dtype": self.dtype, "meta_shape": self.meta_shape}

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        """Return `(shape, dtype, meta_shape)`."""
        return self.shape, self.dtype, self.meta_shape

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_tuple())

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


def as_shape(shape: Iterable[int]) -> Shape:
    """Return a shape that a user gave as a tuple of Python ints."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"A shape is a sequence of ints, like (2, 3), not {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"The sizes in a shape cannot be negative, but got {sizes}.")
    return sizes


def as_spec(
    shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = None
) -> Spec:
    """Return the parts of a type that a user gave, in the IR's form."""
    meta = () if meta_shape is None else as_shape(meta_shape)
    return Spec(as_shape(shape), dtypes.dtype.as_dtype(dtype), meta)
