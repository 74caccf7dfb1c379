import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, Case, Row, sample


def matrix_of(codes, scales):
    """Read each weight from where the format says that it lies."""
    per_byte = 2 if codes.dtype == np.uint8 else 1
    rows = codes.shape[1] * 4 * per_byte
    row, column = np.indices((rows, scales.shape[1]))
    whole = codes[column // 16, row // (4 * per_byte), column % 16, row % 4].astype(int)
    if per_byte == 2:
        whole = np.where(row % 8 < 4, whole % 16, whole // 16) - 8
    return whole * scales[row // (rows // len(scales)), column].astype(np.float64)


def product(shape, columns, bits, dtype=np.float32, group_size=32):
    rows, panels = shape[-1], -(-columns // 16)
    if bits == 8:
        codes = sample((panels, rows // 4, 16, 4), np.int8, -127, 127)
    else:
        codes = sample((panels, rows // 8, 16, 4), np.uint8, 0, 255)
    scales = sample((rows // group_size, columns), BFLOAT16, -0.1, 0.1)
    return Case(sample(shape, dtype), codes, scales)


ROWS = [
    Row(
        ops.quantized_matmul,
        lambda x, codes, scales: x @ matrix_of(codes, scales),
        [
            product((2, 64), 19, bits=8),
            product((64,), 32, bits=4),
            product((2, 1, 32), 5, bits=4, dtype=np.float16),
            product((1, 128), 16, bits=8, dtype=BFLOAT16, group_size=64),
            product((0, 32), 16, bits=8).values_only(),
            product((37, 576), 200, bits=8, dtype=np.float16).values_only(),
            product((3, 576), 200, bits=4, dtype=BFLOAT16, group_size=96).values_only(),
        ],
        wrt=[0],
        saves=[1, 2],
        floor=0.02,  # Activations that are rounded to int8 move a sum by 0.4% of a typical one.
    ),
]
