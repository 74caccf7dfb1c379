"""The streams of a program, by name and by position."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self, TypeVar

import popxl
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl_addons.utils import OrderedDict

S = TypeVar("S", HostToDeviceStream, DeviceToHostStream)


class _Streams(OrderedDict[str, S]):
    """A dict from name to stream that can be indexed and sliced, and iterates over the streams."""

    _add_stream: ClassVar[Callable[..., Any]]

    def __init__(self, /, **streams: tuple[Iterable[int], popxl.dtype]) -> None:
        super().__init__()
        for name, (shape, dtype) in streams.items():
            self[name] = type(self)._add_stream(shape, dtype, name)

    @classmethod
    def from_streams(cls, streams: Iterable[S]) -> Self:
        """Collect existing streams, each under its `tensor_id`."""
        self = cls()
        self.update((stream.tensor_id, stream) for stream in streams)
        return self

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return list(self)[key]
        if hasattr(key, "__index__"):
            return self.idx(operator.index(key))
        if key not in self:
            raise KeyError(f"There is no stream called {key!r}, only {list(self.keys())}.")
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> S:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __iter__(self) -> Iterator[S]:  # type: ignore[override]
        return iter(self.values())

    def __reversed__(self) -> Iterator[S]:  # type: ignore[override]
        return reversed(self.values())


class InputStreams(_Streams[HostToDeviceStream]):
    """Makes an input stream for each `name=(shape, dtype)`. Iteration yields the streams."""

    _add_stream = popxl.h2d_stream


class OutputStreams(_Streams[DeviceToHostStream]):
    """Makes an output stream for each `name=(shape, dtype)`. Iteration yields the streams."""

    _add_stream = popxl.d2h_stream
