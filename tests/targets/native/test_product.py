"""The native product on drawn shapes, against NumPy."""

import numpy as np
import pytest

from popxl.targets.cpu.native.product import Matrices, product
from popxl.targets.cpu.native.vectors import BFLOAT16, FLOAT8
from popxl.targets.cpu.native.weights import Floats
from popxl.targets.cpu.strides import Run
from tests.targets.native.guarded import CPUS, between_guards, guarded
from tests.values.helpers import long


def drawn_size(rng, largest):
    """Often next to a power of two, where blocks and vectors end."""
    return int(
        np.clip(2 ** rng.integers(0, 12) + rng.integers(-3, 4), 1, None) % largest or largest
    )


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("dtype", "heights", "order"),
    [
        (np.float16, [1], "kn"),
        (BFLOAT16, [3, 6, 9], "nk"),
        (np.float32, [5, 50, 391], "kn"),
        long(np.float16, [17, 100, 400], "nk"),
        long(np.float32, [1], "nk"),
        long(BFLOAT16, [4], "kn"),
        long(FLOAT8[0], [2], "nk"),
        long(FLOAT8[1], [20], "kn"),
        long(np.int8, [2], "kn"),
    ],
)
def test_any_size_gives_numpys_sums(cpu, dtype, heights, order):
    rng = np.random.default_rng(len(heights))
    with between_guards(cpu):
        for _ in range(25):
            count, depth, width = (
                rng.integers(1, 3),
                1 + drawn_size(rng, 700),
                1 + drawn_size(rng, 1700),
            )
            rows = rng.integers(-9, 10, (count, rng.choice(heights), depth)).astype(np.float32)
            w = rng.integers(-4, 5, (count, depth, width)).astype(dtype)
            stored, strides = (w, (width, 1)) if order == "kn" else (w.swapaxes(1, 2), (1, depth))
            runs = map(Run, (depth, width), strides)
            matrices = Matrices(
                stored, Floats(np.dtype(dtype)), *runs, np.arange(count) * w[0].size
            )
            found = product(rows, matrices, range(count))
            np.testing.assert_array_equal(found, rows @ w.astype(np.float32), strict=True)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("order", ["nk", "kn", long("apart")])
def test_bfloat16_in_pairs_gives_numpys_sums(cpu, order, monkeypatch):
    monkeypatch.setattr("popxl.targets.cpu.native.product.multiplies_pairs", lambda: True)
    rng = np.random.default_rng(0)
    with between_guards(cpu):
        for _ in range(12):
            depth, width, gap = 2 * drawn_size(rng, 700), 1 + drawn_size(rng, 300), rng.integers(2)
            rows = rng.integers(-9, 10, (1, rng.choice([17, 50, 391]), depth)).astype(np.float32)
            strides = {"nk": (1, depth + gap), "kn": (width + gap, 1), "apart": (2 * width, 2)}
            places = np.add.outer(*map(np.multiply, map(range, (depth, width)), strides[order]))
            # A NaN lies wherever the matrix does not.
            stored = np.full(places.max() + 1, np.nan, BFLOAT16)
            stored[places] = w = rng.integers(-4, 5, (depth, width)).astype(np.float32)
            runs = map(Run, (depth, width), strides[order])
            matrices = Matrices(stored, Floats(BFLOAT16), *runs, np.zeros(1, int))
            np.testing.assert_array_equal(product(rows.astype(BFLOAT16), matrices), rows @ w)


@pytest.mark.parametrize("dtype", [long(np.float16), long(BFLOAT16), *FLOAT8])
def test_every_number_of_a_narrow_type_is_read_as_itself(dtype):
    size = np.dtype(dtype).itemsize
    w = np.arange(256**size).astype(f"u{size}").view(dtype)
    with between_guards("host"), np.errstate(invalid="ignore"):
        matrices = Matrices(w, Floats(w.dtype), Run(1, 0), Run(len(w), 1), np.zeros(1, int))
        found = product(np.ones((1, 1, 1), np.float32), matrices)
        np.testing.assert_array_equal(found.ravel(), w.astype(np.float32))


def test_matrices_by_address_may_have_any_alignment():
    rng = np.random.default_rng(0)
    w, rows = rng.integers(-4, 5, (3, 37, 51)).astype(np.float16), np.ones((1, 1, 37), np.float32)
    kept = [
        guarded(np.append(each.view(np.uint8), np.zeros(i, np.uint8)), at_end=True)
        for i, each in enumerate(w)
    ]
    table = np.array([[each.ctypes.data, 0] for each in kept])
    with between_guards("host"):
        matrices = Matrices(
            table, Floats(w.dtype), Run(37, 51), Run(51, 1), np.zeros(3, int), [2, 0, 1]
        )
        np.testing.assert_array_equal(
            product(rows, matrices), rows @ w[[2, 0, 1]].astype(np.float32)
        )
