"""The names of PopART that PopXL programs use. Any other is refused, with a way out."""

import enum

from popart._internal import ir as _ir
from popxl import dtypes as _dtypes
from popxl._base import refusals, version
from popxl._base.log import getLogger
from popxl.errors import ApplicationRuntimeError as poplar_application_runtime_error
from popxl.errors import PopartError as popart_exception
from popxl.errors import PopartInternalError as popart_internal_exception
from popxl.errors import PopartRuntimeError as popart_runtime_error
from popxl.errors import PoplibsError as poplibs_exception
from popxl.errors import PopxlError as exception
from popxl.ops.collectives.collectives import CommGroupType
from popxl.ops.negative_log_likelihood import ReductionType
from popxl.runtime.devices.info import DeviceInfo, DeviceManager

__version__ = version.__version__

_USE_POPXL = (
    "Build programs with `popxl.Ir` and `popxl.ops`, run them with `popxl.Session`, and add ops "
    "with `popxl.custom_op`."
)
_C_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}

DataType = enum.Enum(  # type: ignore[misc]
    "DataType", [_C_NAMES.get(name, name.upper()) for name in _dtypes._BY_NAME], start=0
)


class VirtualGraphMode(enum.Enum):
    """The values of the session option `virtualGraphMode`, which has no effect."""

    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3


class InferenceSession:
    """PopART's session for ONNX models. Programs may import it, but not make one."""

    def __new__(cls, *args: object, **kwargs: object) -> "InferenceSession":
        """Refuse, and say what to use."""
        raise refusals.unsupported("`popart.InferenceSession`", _USE_POPXL)


def versionString() -> str:
    """Return a description of this implementation, for run logs."""
    return f"{__version__} (popxl on JAX)"


__getattr__ = refusals.refuse_the_rest(__name__, _USE_POPXL)
