import numpy as np

import popxl
from popxl import ops
from tests.ops.table import BFLOAT16, FLOAT8S, Case, Gradient, Row, sample


def product(lhs, rhs, dtype=np.float32, **kwargs):
    return Case(sample(lhs, dtype), sample(rhs, dtype), **kwargs)


def einsum(equation, *shapes, dtype=np.float32):
    return Case(equation, *(sample(shape, dtype) for shape in shapes))


def ones(dtype):
    return Case(np.ones((2, 6000), dtype), np.ones((6000, 2), dtype)).values_only()


def scale(log2_scale):
    return np.array(log2_scale, np.int32)


ROWS = [
    Row(
        ops.matmul,
        lambda lhs, rhs, **options: np.matmul(lhs, rhs, dtype=np.result_type(lhs, np.int64)),
        [
            product((2, 3), (3, 4)),
            product((3,), (3,), np.float64),
            product((3,), (2, 3, 2), np.float16, partials_type=popxl.float16),
            product((2, 2, 3), (3,), BFLOAT16),
            product((2, 2, 3), (3, 2), available_memory_proportion=0.2),
            product((2, 1, 2, 3), (3, 3, 2)),
            product((2, 3), (3, 2), np.float16, output_type=popxl.float32),
            product((2, 2, 3), (2, 3, 2), BFLOAT16, output_type=popxl.float32),
            product((2, 3), (3, 2), output_type=popxl.float16),
            product((2, 3), (3, 2), np.int32),
            product((2, 3), (3, 2), np.complex128),
            product((2, 2, 0), (0, 2)),
            Case(np.int8([100, 100]), np.int8([100, 100]), output_type=popxl.int32),
            ones(np.float16),
            ones(BFLOAT16),
        ],
        dtype=lambda lhs, rhs, output_type=None, **options: output_type,
        saves=[0, 1],
    ),
    Row(
        ops.matmul_pow2scaled,
        lambda lhs, rhs, log2_scale: lhs @ rhs * 2.0**log2_scale,
        [
            Case(sample((2, 3), FLOAT8S[0]), sample((3, 4), FLOAT8S[0]), scale(2)),
            Case(sample((2, 2, 3), FLOAT8S[0]), sample((3,), FLOAT8S[1]), scale(-1)),
            # The product overflows float16 until it is scaled.
            Case(*(sample((2, 2), FLOAT8S[1], 1e4, 5e4) for _ in range(2)), scale(-20)),
        ],
        dtype=np.float16,
        gradient=Gradient.REFUSED,
    ),
    Row(
        ops.einsum,
        np.einsum,
        [
            einsum("bij,bjk->bik", (2, 2, 3), (2, 3, 2)),
            einsum("kj, ji", (2, 3), (3, 4), dtype=np.float16),
            einsum("...ij,...jk", (2, 1, 2, 3), (3, 3, 2), dtype=BFLOAT16),
            einsum("i...j->j...", (2, 3, 4), dtype=np.float64),
            einsum("ii", (3, 3)),
            einsum("ij,j,->i", (2, 3), (1,), ()),
            einsum("ij,j->", (2, 3), (3,), dtype=np.int8),
            einsum("i,J->Ji", (2,), (3,), dtype=np.complex64),
        ],
        saves=[0, 1],
    ),
]
