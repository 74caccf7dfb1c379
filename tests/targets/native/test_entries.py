"""The copies to and from entries on drawn shapes and between guard pages, against NumPy."""

import numpy as np
import pytest

from popxl.targets.cpu.native import entries
from tests.targets.native.guarded import CPUS, between_guards, guarded


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("is_a_trial", [False, True])
def test_lines_are_copied_to_their_rooms_and_back(cpu, is_a_trial):
    rng = np.random.default_rng(0)
    with between_guards(cpu):
        for _ in range(60):
            dtype, lines = rng.choice(["u1", "u2", "u8"]), rng.integers(0, 6)
            length = rng.choice([0, 1, 63, rng.integers(50_000)])
            size = max(length + rng.choice([0, 1, 2 * length + 5]), 1)
            before, data = (rng.integers(0, 99, s, dtype) for s in [(3, size), (lines, length)])
            old = [*map(guarded, before)]
            rooms = [*map(guarded, ~before)] if is_a_trial else old
            table = np.array(
                [[x.ctypes.data for x in pair] for pair in zip(old, rooms, strict=True)]
            )
            records, last = rng.integers(0, 3, lines), size - length
            positions, expected = rng.choice([-1, 0, last // 2, last], lines), before.copy()
            for record, position, line in zip(records, positions, data, strict=True):
                if position >= 0:
                    expected[record, position : position + length] = line

            table = entries.store(table, records, positions, data, size)
            np.testing.assert_array_equal(entries.load(table, np.arange(3), 0, expected), expected)
            ends = expected[records, last:]
            np.testing.assert_array_equal(entries.load(table, records, last, ends), ends)
            np.testing.assert_array_equal(old, before if is_a_trial else expected)
