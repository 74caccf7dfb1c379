"""Making a stream and using it, in one step."""

from typing import Any

import numpy as np

import popxl
from popxl import ops
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.utils import to_numpy

__all__ = ["host_load", "host_store"]


def host_load(
    t: Any, dtype: popxl.dtype, name: str
) -> tuple[np.ndarray, HostToDeviceStream, popxl.Tensor]:
    """Make the input stream `<name>_stream` for data shaped like `t` on one replica, and load it.

    Returns:
        `t` as an array of `dtype`, the stream and the loaded tensor. `Session.run` must still be
        given the stream's data.
    """
    data = to_numpy(t, dtype)
    stream = popxl.h2d_stream(data.shape, dtype, f"{name}_stream")
    return data, stream, ops.host_load(stream, name)


def host_store(t: popxl.Tensor) -> DeviceToHostStream:
    """Send `t` to a new output stream `<t.name>_stream`, and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
