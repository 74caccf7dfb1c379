"""Exception types. The `popart` module exports them under the names that programs catch."""


class PopxlError(Exception):
    """Base of the errors that the compiler and the runtime raise (`popart.exception`)."""


class PopartError(PopxlError):
    """A graph is not valid (`popart.popart_exception`)."""


class PopartInternalError(PopartError):
    """A graph breaks a rule of the IR itself (`popart.popart_internal_exception`)."""


class PopartRuntimeError(PopartError):
    """A run failed (`popart.popart_runtime_error`)."""


class OutOfMemoryError(PopartRuntimeError, MemoryError):
    """A run could not get its memory. The message says whether any state is lost."""


class PoplibsError(PopxlError):
    """An op cannot be computed with the settings it was given (`popart.poplibs_exception`)."""


class ApplicationRuntimeError(PopxlError):
    """A value was out of range during a run (`popart.poplar_application_runtime_error`)."""


class UndefinedValue(Exception):
    """A property has no value yet, such as the IPU of a tensor that no op uses."""


class UnsupportedError(NotImplementedError, AttributeError):
    """A name belongs to Graphcore's C++ core and has no counterpart here.

    It is an `AttributeError` too, so that `hasattr` answers instead of raising.
    """


class SurprisingValueWarning(UserWarning):
    """A line is valid PopXL, but hardly computes what it seems to, as with `int_tensor * 0.5`."""
