"""Streams: the data that a run takes from the host and gives back to it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from popxl import dtypes
from popxl._build.tensor_spec import TensorSpec, as_spec
from popxl.context import get_current_context
from popxl.core.ir import Kind, Value
from popxl.core.op import Shape
from popxl.tensor import Tensor


class Stream:
    """A channel between the host and the replicas. Any graph of the Ir can use it."""

    _value: Value

    def __init__(self) -> None:
        raise NotImplementedError(
            "A stream cannot be constructed directly. Use `popxl.h2d_stream` or `popxl.d2h_stream`."
        )

    @classmethod
    def _add(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Self:
        context = get_current_context()
        program = context.graph._body.program
        self = object.__new__(cls)
        self._value = context._root(program).add_value(
            context._scoped(name), as_spec(shape, dtype), Kind.STREAM
        )
        program.streams[self._value] = self
        return self

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        """The shape of one transfer on one replica."""
        return self._value.shape

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype."""
        return TensorSpec(*self._value.spec)

    @property
    def tensor_id(self) -> str:
        """The name, which is unique in the Ir. One made in an entry point starts with `<name>/`."""
        return self._value.id

    def __repr__(self) -> str:
        return f"{type(self).__name__} {Tensor._of(self._value)!r}"


class HostToDeviceStream(Stream):
    """An input of a run, read by `ops.host_load`."""


class DeviceToHostStream(Stream):
    """An output of a run, written by `ops.host_store`."""


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    """Add an input stream. `shape` is that of one transfer on one replica."""
    return HostToDeviceStream._add(shape, dtype, name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    """Add an output stream. `shape` is that of one transfer on one replica."""
    return DeviceToHostStream._add(shape, dtype, name or "d2h_stream")
