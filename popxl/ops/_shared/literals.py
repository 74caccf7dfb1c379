"""Operands that may be given as plain numbers, which become constants."""

import numbers

import numpy as np

from popxl import dtypes
from popxl.tensor import Tensor, add_operand_constant
from popxl.utils import to_numpy

Operand = Tensor | float


def is_number(operand: object) -> bool:
    """Whether `operand` is a Python or NumPy scalar."""
    is_bfloat16 = isinstance(operand, dtypes.bfloat16._native.type)
    return is_bfloat16 or isinstance(operand, numbers.Number | np.bool_)


def as_tensors(*operands: Operand) -> list[Tensor]:
    """Return `operands`, with each number as a constant in the dtype of the first Tensor.

    With no Tensor, the dtype is what `popxl.constant` would give them together. Anything that is
    neither is passed on, for `emit` to refuse under its parameter's name.
    """
    literals = [operand for operand in operands if is_number(operand)]
    if not literals:
        return list(operands)  # type: ignore[arg-type]
    known = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    dtype = known[0] if known else dtypes.dtype.as_dtype(to_numpy(literals).dtype)
    return [
        Tensor._of(add_operand_constant(x, dtype)) if is_number(x) else x  # type: ignore[misc]
        for x in operands
    ]
