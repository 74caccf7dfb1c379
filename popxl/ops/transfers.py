"""Moving data between a graph and the host, or a remote buffer."""

from popxl import dtypes
from popxl._build.emit import check_operands, emit, emit_all, emit_inplace
from popxl.context import get_current_graph
from popxl.core.builtins import HOST_LOAD, HOST_STORE, REMOTE_LOAD, REMOTE_STORE
from popxl.core.ir import Buffer, Value
from popxl.ops._shared.numbers import as_int
from popxl.ops.init import init
from popxl.remote_buffer import RemoteBuffer
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Tensor, constant


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """Return the stream's next transfer. Each execution takes one more of a run's input rows."""
    stream = _placeholder(h2d_stream, HostToDeviceStream)
    name = name or stream.id
    target = init(stream.shape, stream.dtype, f"{name}_init")
    return emit(HOST_LOAD, target, name=f"{name}_hostload", stream=stream)


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Send `t` to the host. Each execution fills one more of a run's output rows."""
    stream = _placeholder(d2h_stream, DeviceToHostStream)
    check_operands(t=t)
    if t.dtype is not stream.dtype or t.shape != stream.shape:
        raise ValueError(
            f"Cannot store {t._value} in the stream {stream}. Make the stream with "
            "`popxl.d2h_stream(t.shape, t.dtype)`."
        )
    emit_all(HOST_STORE, t, stream=stream)


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """Return a copy of entry `offset`, which may be computed at run time."""
    buffer, offset = _buffer(remote_buffer), _offset(offset)
    name = name or f"id_{buffer.id}_offset_{offset.name}"
    target = init(buffer.shape, buffer.dtype, f"{name}_remote_load", meta_shape=buffer.meta_shape)
    return emit(REMOTE_LOAD, target, offset, name=f"{name}_remote_loaded", buffer=buffer)


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t` with entry `offset` and return an alias of it."""
    check_operands(t=t)
    buffer = _buffer(remote_buffer)
    remote_buffer.validate_tensor_matches_buffer(t)
    loaded = emit_inplace(REMOTE_LOAD, t, _offset(offset), buffer=buffer)
    t._value.meta_shape = loaded._value.meta_shape = buffer.meta_shape
    return loaded


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Copy `t` into entry `offset`."""
    check_operands(t=t)
    buffer = _buffer(remote_buffer)
    remote_buffer.validate_tensor_matches_buffer(t)
    emit_all(REMOTE_STORE, t, _offset(offset), buffer=buffer)


def _placeholder(stream: Stream, kind: type[Stream]) -> Value:
    if not isinstance(stream, kind):
        raise TypeError(f"Expected a {kind.__name__}, but got {stream!r}.")
    if stream._value.body.program is not get_current_graph()._body.program:
        raise ValueError(f"{stream} belongs to another Ir. Make a stream in this one.")
    return stream._value


def _buffer(buffer: RemoteBuffer) -> Buffer:
    if not isinstance(buffer, RemoteBuffer):
        raise TypeError(f"Expected a RemoteBuffer, but got {buffer!r}.")
    if buffer._program is not get_current_graph()._body.program:
        raise ValueError(f"{buffer} belongs to another Ir. Make a buffer in this one.")
    return buffer._buffer


def _offset(offset: int | Tensor) -> Tensor:
    if isinstance(offset, Tensor):
        check_operands(offset=offset)
        return offset
    if not 0 <= as_int("offset", offset) < 2**32:
        raise ValueError(f"`offset` is {offset}, but entries are counted from 0, in 32 bits.")
    return constant(offset, dtypes.uint32, "offset")
