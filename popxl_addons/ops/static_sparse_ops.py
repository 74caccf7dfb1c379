"""Products with a sparse matrix that is fixed when the graph is built."""

from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl._build.emit import check_operands

__all__ = ["dense_const_sparse_matmul", "random_sparse"]


def dense_const_sparse_matmul(lhs: Tensor, rhs: Any, output_cols: int) -> Tensor:
    """Return `lhs @ rhs`, where `rhs` is a SciPy CSR matrix with `output_cols` columns.

    `rhs` becomes a dense constant of `lhs`'s dtype, so its zeros save neither memory nor time.
    """
    check_operands(lhs=lhs)
    if lhs.dtype not in (popxl.float16, popxl.bfloat16, popxl.float32):
        raise RuntimeError(f"`lhs` must be float16, bfloat16 or float32, but is {lhs._value}.")
    if getattr(rhs, "format", "csr") != "csr" or not hasattr(rhs, "indptr"):
        raise TypeError(
            f"`rhs` must be a CSR matrix, not a {type(rhs).__name__}. Convert it with "
            "`scipy.sparse.csr_matrix`."
        )
    if np.max(rhs.indices, initial=-1) >= output_cols:
        raise ValueError(
            f"`output_cols` is {output_cols}, but `rhs` has an entry in column {max(rhs.indices)}."
        )
    row_lengths = np.diff(rhs.indptr)
    dense = np.zeros((len(row_lengths), output_cols), lhs.dtype.as_numpy())
    rows = np.repeat(np.arange(len(dense)), row_lengths)
    np.add.at(dense, (rows, rhs.indices), np.asarray(rhs.data, dense.dtype))
    return ops.matmul(lhs, popxl.constant(dense, lhs.dtype, "rhs"))


def random_sparse(dense: np.ndarray, density: float = 0.5) -> np.ndarray:
    """Zero each entry of `dense` **in place** with probability `1 - density`, and return it.

    The draws come from NumPy's global generator. If they would zero all, the first entry is kept.
    """
    dropped = np.asarray(np.random.binomial(1, 1 - density, dense.shape), bool)
    if dropped.all():
        dropped.flat[:1] = False
    dense[dropped] = 0
    return dense
