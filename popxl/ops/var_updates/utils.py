"""A name that custom optimizer ops import from Graphcore's PopXL."""

from typing import Any, NoReturn

from popxl.errors import UnsupportedError


def handle_optimizer_value(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise: it wires a factor into a C++ op, and there are none here."""
    raise UnsupportedError(
        "`handle_optimizer_value` serves PopART's C++ ops and is not supported here. Write the op "
        "with `popxl.custom_op`, which takes Tensors as operands and numbers as keywords."
    )
