"""Interval arithmetic: for each element, all the values that a right compiler may give.

The ends are float64, in which -0.0 counts as below 0.0. Where there is no freedom they are equal,
and the comparison is exact. Results are not rounded until `rounded` is called.
"""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
ALL_FLOATS = (*FLOATS, "float64")  # Only sums and casts are done in float64.
UNIT = 2.0**-24  # The largest relative error of one rounding to float32.
TINY = 2.0**-126  # A CPU may take anything smaller as 0.
HUGE = float(np.finfo(np.float32).max)


class Bounds(NamedTuple):
    """An element is between `low` and `high`, or NaN if `nan`. If it must be NaN, both ends are."""

    low: np.ndarray
    high: np.ndarray
    nan: np.ndarray

    def map(self, function):
        return Bounds(*map(function, self))

    @property
    def shape(self):
        return self.low.shape

    @property
    def is_known(self):
        return (self.low == self.high) & ~self.nan

    @property
    def ends(self):
        return (self.low,) if self.low is self.high else (self.low, self.high)


def exactly(array):
    array = np.asarray(array).astype(float)
    return Bounds(array, array, np.isnan(array))


ZERO, ONE, TWO, NAN = map(exactly, (0, 1, 2, np.nan))
ANYTHING = Bounds(np.array(-np.inf), np.array(np.inf), np.array(True))


def _lesser(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def _greater(a, b):
    return -_lesser(-a, -b)


def _around(values, nan):
    nan = functools.reduce(np.logical_or, map(np.isnan, values), nan)
    return Bounds(functools.reduce(_lesser, values), functools.reduce(_greater, values), nan)


def either(a, b):
    return Bounds(_lesser(a.low, b.low), _greater(a.high, b.high), a.nan | b.nan)


def pick(mask, a, b):
    if not mask.any() and mask.shape == b.shape:
        return b
    return Bounds(*(np.where(mask, x, y) for x, y in zip(a, b, strict=True)))


def contains(x, array):
    array = np.asarray(array).astype(float)
    has_sign = np.where(np.signbit(array), np.signbit(x.low), ~np.signbit(x.high))
    return np.where(np.isnan(array), x.nan, (x.low <= array) & (array <= x.high) & has_sign)


def monotonic(function, x):
    return _around([function(end) for end in x.ends], x.nan)


def with_either_zero(x):
    return Bounds(np.where(x.low == 0, -0.0, x.low), x.high + 0.0, x.nan)


def _is_subnormal(x):
    return functools.reduce(np.logical_or, [(abs(end) < TINY) & (end != 0) for end in x.ends])


def flushed(x):
    """Allow for subnormal numbers becoming 0."""
    if not _is_subnormal(x).any():
        return x
    return either(x, monotonic(lambda end: np.where(abs(end) < TINY, end * 0, end), x))


def roughly(x, units=4, absolute=0.0, dtype="float32"):
    """Allow for the errors of a formula that is computed in `dtype`."""
    unit, _ = limits(dtype)
    less, more = 1 - units * unit, 1 + units * unit
    low = x.low * np.where(x.low > 0, less, more) - absolute
    high = x.high * np.where(x.high > 0, more, less) + absolute
    x = with_either_zero(Bounds(low, high, x.nan))
    return either(x, rounded(x, dtype))


def native(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def limits(dtype):
    """Return the relative error of a rounding, and the largest number.

    In float64 the bounds are themselves rounded, which doubles the error.
    """
    info = ml_dtypes.finfo(native(dtype))
    return float(info.eps) / (1 if dtype == "float64" else 2), float(info.max)


def rounded(x, dtype):
    """Return `x` as a tensor of `dtype` holds it. Integers must be whole already, and wrap."""
    if dtype == "float64":
        return x
    if dtype in FLOATS:
        return monotonic(
            lambda end: end.astype("f4").astype(native(dtype)).astype(float), flushed(x)
        )
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fits = (x.low >= least) & (x.high <= most)
    wrapped = np.where(x.is_known, x.low, 0).astype(np.int64).astype(dtype).astype(float)
    low = np.where(fits, x.low + 0.0, np.where(x.is_known, wrapped, least))
    high = np.where(fits, x.high + 0.0, np.where(x.is_known, wrapped, most))
    return Bounds(low, high, np.zeros(x.shape, bool))


def _at_corners(function, a, b, has_a_pole=False):
    """For a function whose extremes are at the operands' ends, unless it `has_a_pole` inside."""
    corners = [function(x, y) for x in a.ends for y in b.ends]
    result = _around(corners, a.nan | b.nan)
    if len(corners) == 1:
        return result
    is_a_range = (a.low < a.high) | (b.low < b.high)
    is_wild = has_a_pole | (is_a_range & np.isnan(corners).any(0))
    return pick(is_wild & ~np.isnan(a.low) & ~np.isnan(b.low), ANYTHING, result)


def _spans_zero(x):
    return np.signbit(x.low) != np.signbit(x.high)


def _may_be_infinite(x):
    return np.isinf(x.low) | np.isinf(x.high)


def may_not_be_finite(x):
    return x.nan | _may_be_infinite(x)


def negate(x):
    return monotonic(np.negative, x)


def add(a, b):
    return _at_corners(np.add, a, b)


def sub(a, b):
    return _at_corners(np.subtract, a, b)


def mul(a, b):
    meets = (_spans_zero(a) & _may_be_infinite(b)) | (_spans_zero(b) & _may_be_infinite(a))
    return _at_corners(np.multiply, a, b, meets)


def div(a, b):
    has_zero = (b.low == 0) | (b.high == 0)
    return _at_corners(np.divide, a, b, _spans_zero(b) | (_spans_zero(a) & has_zero))


def magnitude(x):
    result = monotonic(np.abs, x)
    return result._replace(low=np.where(_spans_zero(x) & ~np.isnan(x.low), 0.0, result.low))


def of_positive(function, x):
    """For a monotonic function that is NaN below 0."""
    return pick(_spans_zero(x) & ~np.isnan(x.low), ANYTHING, monotonic(function, x))


def smooth(function, x):
    """For a function whose slope is below 2. Nothing is said about it far from 0."""
    middle, radius = (x.low + x.high) / 2, (x.high - x.low) / 2
    value, error = function(middle), 2 * radius + 64 * UNIT * (1 + abs(middle))
    result = Bounds(value - error, value + error, x.nan)
    return pick(magnitude(x).high > 1e4, ANYTHING, result)


def _with_ties(top, has_subnormals):
    """Zeros and subnormal numbers compare as equal, so any of them may be taken as the largest."""
    low = np.where(has_subnormals & (abs(top.low) < TINY), -TINY, top.low)
    return with_either_zero(top._replace(low=low))


def maximum(a, b):
    top = Bounds(*map(np.maximum, a, b))
    return _with_ties(top, _is_subnormal(a) | _is_subnormal(b))


def minimum(a, b):
    return negate(maximum(negate(a), negate(b)))


def truth(certain, possible):
    return Bounds(certain.astype(float), possible.astype(float), np.zeros(certain.shape, bool))


def greater(a, b):
    return truth((a.low > b.high) & ~a.nan & ~b.nan, a.high > b.low)


def at_least(a, b):
    return truth((a.low >= b.high) & ~a.nan & ~b.nan, a.high >= b.low)


def equal(a, b):
    return truth(a.is_known & b.is_known & (a.low == b.low), (a.high >= b.low) & (b.high >= a.low))


def isnan(x):
    return truth(np.isnan(x.low), x.nan)


def where(condition, a, b):
    return pick(condition.low == 1, a, pick(condition.high == 0, b, either(a, b)))


def largest(x, axes):
    top = x.map(lambda array: array.max(axes, keepdims=True))
    return _with_ties(top, _is_subnormal(x).any(axes, keepdims=True))


def is_largest(x, axes):
    """A tensor has one value, so the only element that can equal the maximum does equal it."""
    top = largest(x, axes)
    possible = x.high >= top.low
    certain = (x.low >= top.high) | (possible & (possible.sum(axes, keepdims=True) == 1))
    return truth(certain & ~top.nan, possible)


def _finite(array):
    return np.where(np.isfinite(array), array, 0)


def _has_a_fraction(x):
    return (x.low != x.high) | (x.low != np.floor(x.low))


def total(x, summing, dtype="float32", may_be_scaled=False):
    """Sum in `dtype`, in any order. `summing` adds up the right elements of an array.

    Small whole numbers add up exactly, unless a scaling of the terms may follow their sum instead.
    """
    unit, huge = limits(dtype)

    def anywhere(mask):
        return summing(mask * 1.0) > 0

    low, high = _finite(x.low), _finite(x.high)
    above, below = summing(np.maximum(high, 0)), summing(np.minimum(low, 0))
    size, count = above - below, summing(1.0 * ((low != 0) | (high != 0)))
    rounds = may_be_scaled | ((count > 1) & (anywhere(_has_a_fraction(x)) | (size * unit > 1)))
    error = rounds * (np.expm1((count + 1) * unit) * size + count * TINY)
    may_rise = anywhere(x.high == np.inf) | (above + error > huge)
    may_sink = anywhere(x.low == -np.inf) | (below - error < -huge)
    result = Bounds(
        np.where(may_sink, -np.inf, summing(low) - error),
        np.where(may_rise, np.inf, summing(high) + error),
        anywhere(x.nan) | (may_rise & may_sink),
    )
    rises, sinks = anywhere(x.low == np.inf), anywhere(x.high == -np.inf)
    infinity = np.where(rises, np.inf, -np.inf)
    result = pick(rises | sinks, Bounds(infinity, infinity, result.nan), result)
    return with_either_zero(pick(anywhere(np.isnan(x.low)) | (rises & sinks), NAN, result))


def sums_of_products(contract, a, b, depth, reached, dtype="float32"):
    """Apply `contract`, which adds up to `depth` products for each element, in any order.

    The first axis is the replicas, whose sums may be joined. `reached` takes a mask of each
    operand, and says which results have a factor in either.
    """

    def has_a_factor(test):
        return reached(test(a), test(b))

    (unit, huge), replicas = limits(dtype), len(a.low)
    (left, left_radius), (right, right_radius) = (
        (_finite(x.high + x.low) / 2, _finite(x.high - x.low) / 2) for x in (a, b)
    )
    size = contract(abs(left) + left_radius, abs(right) + right_radius)
    error = contract(abs(left), right_radius) + contract(left_radius, abs(right) + right_radius)
    rounds = has_a_factor(_has_a_fraction) | (size * replicas * unit > 1)
    error += rounds * (depth * replicas + 1) * (unit * size + TINY)
    middle = contract(left, right)
    result = Bounds(middle - error, middle + error, np.zeros(size.shape, bool))
    is_wild = has_a_factor(may_not_be_finite) | ((size + error).sum(0) > huge)
    result = pick(is_wild, ANYTHING, with_either_zero(result))
    return pick(has_a_factor(lambda x: np.isnan(x.low)), NAN, result)


def matmul(a, b, dtype="float32"):
    """Multiply stacks of matrices."""

    def reached(rows, columns):
        return rows.any(-1, keepdims=True) | columns.any(-2, keepdims=True)

    return sums_of_products(np.matmul, a, b, a.shape[-1], reached, dtype)
