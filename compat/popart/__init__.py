"""The names of PopART that PopXL programs use. Any other is refused, with a way out."""

from popxl._base import refusals, version
from popxl._base.log import getLogger
from popxl.errors import ApplicationRuntimeError as poplar_application_runtime_error
from popxl.errors import PopartError as popart_exception
from popxl.errors import PopartInternalError as popart_internal_exception
from popxl.errors import PopartRuntimeError as popart_runtime_error
from popxl.errors import PoplibsError as poplibs_exception
from popxl.errors import PopxlError as exception
from popxl.ops.negative_log_likelihood import ReductionType
from popxl.runtime.devices.info import DeviceInfo, DeviceManager

__version__ = version.__version__


def versionString() -> str:
    """Return a description of this implementation, for run logs."""
    return f"{__version__} (popxl on JAX)"


__getattr__ = refusals.refuse_the_rest(
    __name__,
    "Build programs with `popxl.Ir` and `popxl.ops`, run them with `popxl.Session`, and add ops "
    "with `popxl.custom_op`.",
)
