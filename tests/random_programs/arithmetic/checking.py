"""Says what is wrong with the results that popxl gives for a program."""

import collections
import dataclasses
import traceback
from typing import NamedTuple

import numpy as np
import pytest

from popxl import targets
from popxl.targets.cpu import CPU, attention
from popxl.targets.cpu.tuning import TUNING
from tests.random_programs.arithmetic.oracle import Mismatch, compare
from tests.random_programs.arithmetic.running import run

# No value depends on these, so a small program can be sent the ways that are meant for large ones.
_LOW_THRESHOLDS = {
    "large_array": 4,
    "slow_array": 8,
    "smallest_stored": 1,
    "shortest_depth": 2,
    "smallest_matrix": 4,
    "narrow_product": 1,
    "fewest_prepared_rows": 1,
    "task_bytes": 256,
    "task_products": 256,
    "native_convolution": 1,
    "native_depthwise": 1,
    "fewest_outputs": 1,
    "fewest_part_pixels": 8,
    "shortest_tap": 3,
    "fewest_skipped_keys": 1,
}
_ANY_ATTENTION = dataclasses.replace(attention.KERNEL, fewest_tokens=1, fewest_scores=1)
_FUSING_ALL = dataclasses.replace(
    CPU, kernels=tuple(_ANY_ATTENTION if k is attention.KERNEL else k for k in CPU.kernels)
)


class Verdict(NamedTuple):
    """`failure` names the kind of what went wrong, and is empty if nothing did."""

    failure: str
    message: str = ""
    counts: collections.Counter | None = None


def check(program):
    try:
        with np.errstate(all="ignore"):
            return Verdict("", counts=compare(program, run(program)))
    except Mismatch as mismatch:
        return Verdict("wrong value", str(mismatch))
    except Exception as error:
        return Verdict(type(error).__name__, traceback.format_exc(-3))


def check_with_low_thresholds(program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "CPU", _FUSING_ALL)
        for name, value in _LOW_THRESHOLDS.items():
            patch.setattr(TUNING, name, value)
        return check(program)
