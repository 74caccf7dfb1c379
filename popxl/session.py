"""The import path of `Session`."""

from popxl.runtime.session import Session, d2hStreamBufferMaps, h2dStreamBufferMaps

__all__ = ["Session", "d2hStreamBufferMaps", "h2dStreamBufferMaps"]
