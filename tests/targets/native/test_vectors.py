"""The functions that kernels compute on vectors, against NumPy's in float64."""

import functools
from typing import NamedTuple

import numpy as np

from popxl.targets.cpu.native import vectors
from popxl.targets.cpu.native.library import Stage, launch
from tests.targets.native.guarded import between_guards


class Sizes(NamedTuple):
    length: int


def write(task, sizes, x, y, *, name):
    def one(at, count):
        (y + at).store(getattr(vectors, name)((x + at).load(vectors.lanes(), count)), count)

    vectors.for_each_vector(sizes.length, one)


def applied(name, x):
    with between_guards("host"):
        return launch([Stage(functools.partial(write, name=name), 1)], Sizes(len(x)), [x], [x])[0]


def test_the_exponential():
    x = np.float32([*np.linspace(-87, 0, 100_001), -88, -1e4, -3e38, -np.inf, np.nan])
    np.testing.assert_allclose(applied("exp", x), np.exp(np.float64(x)), 2.0**-23, 2.0**-126)


def test_the_hyperbolic_tangent():
    x = np.float32([*np.linspace(-12, 12, 100_001), 1e-20, -3e38, np.inf, np.nan])
    np.testing.assert_allclose(applied("tanh", x), np.tanh(np.float64(x)), 2.0**-21)
