"""The names of PopART that PopXL programs use."""

from popxl.errors import ApplicationRuntimeError as poplar_application_runtime_error
from popxl.errors import PopartError as popart_exception
from popxl.errors import PopartInternalError as popart_internal_exception
from popxl.errors import PopartRuntimeError as popart_runtime_error
from popxl.errors import PoplibsError as poplibs_exception
from popxl.errors import PopxlError as exception
