"""Steps that reduce, move or multiply whole arrays."""

import math

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.operations import OPERATIONS
from tests.random_programs.arithmetic.steps.collectives import perhaps_all_reduced


def reduction(draft, x):
    rng, rank = draft.rng, len(x.shape)
    op = rng.choice(["sum", "sum", "mean", "sumsquare", "max", "min", "has_its_max", "softmax"])
    if not rank or (op in ("mean", "softmax") and x.dtype not in FLOATS):
        return None
    if op == "softmax":
        axes = tuple(range(rng.randrange(rank), rank))
        return draft.emit(op, x, axes=rng.choice([axes, axes[:1]]))
    if draft.needs_gradient and not OPERATIONS[op].gradients:
        return None
    axes = tuple(sorted(rng.sample(range(rank), rng.choice([1, rng.randint(1, rank)]))))
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    y = draft.emit(op, x, shape=kept, axes=axes)
    if draft.chance(0.4):
        return draft.emit(rng.choice(["sub", "div", "mul"]), x, y)
    return draft.reshaped(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


def cumsum(draft, x):
    if x.shape:
        return draft.emit("cumsum", x, axis=draft.rng.randrange(len(x.shape)))


def move(draft, x):
    rng, rank = draft.rng, len(x.shape)
    op = rng.choice(["reshape", "transpose", "slice", "pad", "gather", "concat", "broadcast"])
    room = draft.limit // math.prod(x.shape)
    if op == "broadcast" and room > 1:
        # An op that changes no value but broadcasts, so that a reduction may follow that.
        shape = (rng.randint(2, min(room, 70)), *[1] * rank)
        always = draft.emit("constant", shape=shape, dtype="bool", value=True)
        return draft.emit("where", always, x, x)
    if op in ("reshape", "broadcast") or not rank:
        return draft.with_rank(x, rng.choice([n for n in range(1, 5) if n != rank]))
    if op == "transpose":
        order = tuple(rng.sample(range(rank), rank))
        return draft.emit(op, x, shape=[x.shape[axis] for axis in order], permutation=order)
    axis = rng.randrange(rank)
    length = x.shape[axis]

    def resized(n):
        return (*x.shape[:axis], n, *x.shape[axis + 1 :])

    if op == "slice":
        start, step = rng.randint(0, length // 2), rng.randint(1, 2)
        shape = resized(len(range(start, length, step)))
        return draft.emit(op, x, shape=shape, axis=axis, start=start, step=step)
    if op == "gather":
        count = rng.randint(1, length * max(1, min(room, 4)))
        return draft.emit(op, x, shape=resized(count), axis=axis, count=count)
    if room < 2:
        return None
    if op == "pad":
        widths = tuple((1, 2) if i == axis else (0, 0) for i in range(rank))
        return draft.emit(op, x, shape=resized(length + 3), pad_width=widths)
    pair = rng.sample([x, draft.like(x.shape, x.dtype)], 2)
    return draft.emit(op, *pair, shape=resized(2 * length), axis=axis)


def matmul(draft, x):
    return perhaps_all_reduced(draft, product(draft, x))


def product(draft, x):
    rng = draft.rng
    x = draft.with_rank(x, 2) if len(x.shape) < 2 else x
    *stack, rows, columns = x.shape
    is_left = draft.chance(0.6)
    depth, free = (columns, rows) if is_left else (rows, columns)
    most = max(1, draft.limit // (math.prod(stack) * max(depth, free)))
    n = min(most, rng.choice([1, 2, 3, 8, 17, 64, 200]))
    shape = (*rng.choice([(), stack]), *((depth, n) if is_left else (n, depth)))
    if draft.chance(0.3):
        order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        other = draft.like(tuple(shape[axis] for axis in order), x.dtype)
        other = draft.emit("transpose", other, shape=shape, permutation=order)
    else:
        other = draft.like(shape, x.dtype)
    operands, shape = ((x, other), (rows, n)) if is_left else ((other, x), (n, columns))
    return draft.emit("matmul", *operands, shape=(*stack, *shape))


def pool(draft, x):
    rng = draft.rng
    op = rng.choice(["max_pool", "max_pool", "average_pool"]) if x.dtype in FLOATS else "max_pool"
    x = draft.with_rank(x, 4)
    lengths = x.shape[2:]
    kernel = tuple(min(n, rng.choice([2, 2, 3, 4])) for n in lengths)
    stride = tuple(rng.choice([1, 2, k]) for k in kernel)
    padding = tuple(rng.choice([0, 0, k // 2]) for k in kernel)
    steps = [
        (n + 2 * p - k) // s + 1
        for n, p, k, s in zip(lengths, padding, kernel, stride, strict=True)
    ]
    shape = (*x.shape[:2], *steps)
    return draft.emit(op, x, shape=shape, kernel_size=kernel, stride=stride, padding=padding * 2)
