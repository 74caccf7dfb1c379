"""Steps whose sums go wrong if they are narrowed or split: 64-bit sums, and sums of differences.

Either mistake is as small as the rounding of a matmul that comes before. So that matmul is mostly
one of whole numbers, with results just below 2**24. float32 holds those, but not their sums.
"""

import math

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.steps import arrays, formulas

# `s` is a tensor that holds -1.
_DIFFERENCES = (
    *("x - y", "x + -y", "-y + x", "-(y + -x)", "-x - -y", "x + y * -1", "-1 * y + x"),
    *("x + y / -1", "x * 0.5 + y * -0.5", "x + y * s", "x + y / s"),
)


def wide_sum(draft, x):
    """Cast to 64 bits, sum once or twice, and come back with the bits that 32 would lose."""
    is_float, dtype = x.dtype in FLOATS, x.dtype
    sums = [_reduction, _reduction, _cumsum, _matmul] + [_over_replicas] * 4 * (draft.replicas > 1)
    sums = draft.rng.choices(sums, k=draft.rng.choice([1, 1, 2]))
    if is_float and draft.chance(0.6 if sums[0] is _over_replicas else 0.2):
        x, _ = _product(draft, x)
    y = draft.converted(x, "float64" if is_float else "int64")
    for step in sums:
        y = step(draft, y, x.dtype)
    draft.watch(y)
    if not is_float:
        high_bits = draft.converted(draft.converted(y, "float32"), dtype)
        return high_bits if draft.chance(0.5) else draft.converted(y, dtype)
    if draft.chance(0.5):
        y = draft.emit("sub", y, draft.converted(draft.converted(y, "float32"), "float64"))
    y = draft.converted(y, "float32")
    return y if dtype == "float32" else draft.converted(y, dtype)


def _reduction(draft, x, narrow):
    op = draft.rng.choice(["sum", "mean"]) if x.dtype == "float64" else "sum"
    x = x if x.shape else draft.with_rank(x, 1)
    axes = range(len(x.shape))
    axes = tuple(sorted(draft.rng.sample(axes, draft.rng.randint(1, len(axes)))))
    return draft.emit(
        op, x, shape=[1 if i in axes else n for i, n in enumerate(x.shape)], axes=axes
    )


def _cumsum(draft, x, narrow):
    # The oracle's integers are exact only up to 2**53, which a second sum could pass.
    return (x.dtype == "float64" and arrays.cumsum(draft, x)) or _reduction(draft, x, narrow)


def _matmul(draft, x, narrow):
    x = draft.with_rank(x, 2)
    other = draft.source(
        (x.shape[1], 1), narrow, **({} if narrow in FLOATS else {"among": (0, 1, 3)})
    )
    return draft.emit("matmul", x, draft.converted(other, x.dtype), shape=(x.shape[0], 1))


def _over_replicas(draft, x, narrow=None):
    group = max(draft.collective_group(), draft.collective_group(), key=lambda g: g.count(0))
    reduction = draft.rng.choice(["add", "add", "add" if x.dtype == "int64" else "mean"])
    if draft.chance(0.2) and not draft.needs_gradient:
        shape = (-(-math.prod(x.shape) // group.count(0)),)
        return draft.emit("reduce_scatter", x, shape=shape, reduction=reduction, group=group)
    return draft.emit("all_reduce", x, reduction=reduction, group=group)


def difference(draft, x):
    """Sum over replicas the difference of a product and another, or a total that is close to it."""
    if draft.replicas == 1 or x.dtype not in FLOATS:
        return None
    y, another = _product(draft, x)
    x, rng = another(), draft.rng
    minus_one = draft.emit(rng.choice(["variable", "constant"]), shape=(), dtype=y.dtype, value=-1)
    if draft.chance(0.5):
        result = formulas.applied(draft, rng.choice(_DIFFERENCES), x=x, y=y, s=minus_one)
    elif draft.needs_gradient or draft.chance(0.2):
        result = draft.emit("scaled_add", x, y, factors=rng.choice([(1, -1), (-1, 1)]))
    elif draft.chance(0.3):
        terms = rng.choice([("x", "-y"), ("-x", "y")])
        result = draft.emit("add_", *(formulas.applied(draft, text, x=x, y=y) for text in terms))
    else:
        op, factors = rng.choice([("scaled_add_", (1, -1)), ("accumulate_", (-1,))])
        tensors = [minus_one] * draft.chance(0.5)
        result = draft.emit(op, x, y, *tensors, factors=(*factors[:-1], None if tensors else -1))
    if draft.chance(0.2):
        result = formulas.applied(draft, "x * 0.25", x=result)
    return draft.watch(_over_replicas(draft, result))


def _product(draft, x):
    """Return a matmul that depends on `x`, and a function that makes a tensor which is like it."""
    x = draft.with_rank(x, 2)
    rows, depth = x.shape
    columns = max(1, min(draft.limit // max(rows, depth), draft.rng.choice([1, 8, 17])))

    def times_new(left, **attrs):
        right = draft.source((depth, columns), left.dtype, "input", **attrs)
        return draft.emit("matmul", left, right, shape=(rows, columns))

    if draft.needs_gradient or draft.chance(0.25):
        return times_new(x), lambda: times_new(draft.like(x.shape, x.dtype))
    most = math.isqrt(2**24 // depth)
    near = {"kind": "whole", "extremes": 0, "offset": most - 4}

    def another():
        if draft.chance(0.5):
            return times_new(draft.source(x.shape, "float32", **near), **near)
        total = near | {"offset": depth * (most - 4) ** 2}
        return draft.source((rows, columns), "float32", **total)

    x = x if x.dtype == "float32" else draft.converted(x, "float32")
    return times_new(
        formulas.applied(draft, f"floor(clip(x * 3)) + {most - 6}", x=x), **near
    ), another
