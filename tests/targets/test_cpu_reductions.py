"""Sums along rows, at the lengths where their form changes."""

import numpy as np
import pytest

from popxl import ops
from tests.programs import run


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rows_of_each_length_are_summed_in_full(dtype):
    generator = np.random.default_rng(0)
    lengths = 48, 64, 512, 528, 544, 1024, 1056
    arrays = [generator.integers(-9, 10, (90, length)).astype(dtype) for length in lengths]
    for x in arrays:
        x[1, -1], x[2, 17] = np.nan, np.inf
    sums = run(lambda *tensors: [ops.sum(t, 1) for t in tensors], *arrays)
    for actual, x in zip(sums, arrays, strict=True):
        np.testing.assert_array_equal(actual, x.sum(1, np.float64).astype(dtype), strict=True)
