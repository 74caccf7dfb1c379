"""A case for every op, with PyTorch's way to the same result. `single_ops.py` times them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

import popxl
from popxl import ops
from popxl.ops import var_updates

# The ops that have no case, by the reason. One that ends in `_` counts as its plain form.
UNTIMED = {
    "It runs a graph. The `scan-` and `-loop` rows of `make bench` time that": """call scan
        call_with_info conditional conditional_with_info repeat repeat_while repeat_with_info""",
    "It moves data. The `overhead` and `remote-` rows of `make bench` time that": """host_load
        host_store remote_load remote_store""",
    "It compiles to nothing": "detach identity io_tile_copy ipu_copy remote_code_load",
    "Its result has one or two elements at any size": "replica_index split_random_seed",
    "It prints": "print_tensor",
}


@dataclass(frozen=True)
class Operand:
    """Random values from `low` up to `high`. Without a dtype, they have the one that is timed."""

    shape: tuple[int, ...]
    low: float = -3
    high: float = 3
    dtype: popxl.dtype | None = None
    has_gradient: bool = True


class Case:
    """A call of `op`. Each `Operand` among the arguments becomes a tensor, and `peer` takes those.

    Attributes:
        is_compared: The two give the same values, as they do unless they draw random numbers.
    """

    def __init__(self, op, peer: Callable, *args, form="", is_compared=True, **kwargs):
        self.op, self.peer, self.args, self.kwargs = op, peer, args, kwargs
        self.name, self.is_compared = f"{op.__name__}-{form}".rstrip("-"), is_compared
        self.operands = []
        _replaced(list(args), self.operands.append)

    @property
    def is_in_place(self):
        return self.op.__name__.endswith(("_", "var_update"))

    def build(self, *tensors):
        remaining = iter(tensors)
        return self.op(*_replaced(list(self.args), lambda _: next(remaining)), **self.kwargs)


def _replaced(arg, convert):
    if isinstance(arg, list):
        return [_replaced(item, convert) for item in arg]
    return convert(arg) if isinstance(arg, Operand) else arg


def floats(*shape, low=-3, high=3):
    return Operand(shape, low, high)


def fixed(operand):
    """Return the operand of an op that has no gradient for it, in popxl or in PyTorch."""
    return replace(operand, has_gradient=False)


def ints(*shape, below, dtype=popxl.int32):
    return Operand(shape, 0, below, dtype, has_gradient=False)


def flags(*shape):
    return ints(*shape, below=2, dtype=popxl.bool)


def float8s(*shape):
    return Operand(shape, dtype=popxl.float8_143, has_gradient=False)


SEED, NO_SCALE = ints(2, below=1000, dtype=popxl.uint32), ints(below=1)


def cases(size, dtype):
    """Return all cases. A large operand has about a million elements, and a small one 1000."""

    def pick(large, small):
        return large if size == "large" else small

    matrix, images = pick((2048, 768), (16, 64)), pick((8, 64, 56, 56), (2, 8, 8, 8))
    return [
        *elementwise(matrix),
        *reductions(matrix),
        *movements(matrix, images),
        *indexing(*matrix),
        *layers(matrix, images, classes=pick((256, 32000), (16, 64))),
        *products(matrix, images, heads=pick((1, 12, 512, 64), (1, 2, 16, 32))),
        *creation(matrix, dtype),
        *updates(matrix),
    ]


def elementwise(shape):
    x, positive, mask = floats(*shape), floats(*shape, low=0.5), flags(*shape)
    for name in [
        "abs",
        "ceil",
        "cos",
        "erf",
        "exp",
        "floor",
        "isfinite",
        "isinf",
        "isnan",
        "relu",
        "round",
    ]:
        yield Case(getattr(ops, name), getattr(torch, name), x)
    for name in ["sigmoid", "sign", "sin", "tanh"]:
        yield Case(getattr(ops, name), getattr(torch, name), x)
    for name in ["log", "log1p", "log2", "rsqrt", "sqrt"]:
        yield Case(getattr(ops, name), getattr(torch, name), positive)
    for name in ["add", "div", "maximum", "minimum", "mul", "sub"]:
        yield Case(getattr(ops, name), getattr(torch, name), x, positive)
    for name in ["greater", "greater_equal", "less", "less_equal", "not_equal"]:
        yield Case(getattr(ops, name), getattr(torch, name), x, x)
    yield Case(ops.fmod, torch.fmod, x, fixed(positive))
    yield Case(ops.floor_divide, torch.floor_divide, fixed(x), fixed(positive))
    yield Case(ops.equal, torch.eq, x, x)
    yield Case(ops.add, torch.add, x, floats(shape[1]), form="bias")
    yield Case(ops.pow, torch.pow, positive, x)
    yield Case(ops.pow, lambda t: t**2, x, 2, form="square")
    yield Case(ops.negate, torch.neg, x)
    yield Case(ops.clip, lambda t: t.clamp(-1, 2), x, -1, 2)
    yield Case(ops.gelu, lambda t: functional.gelu(t, approximate="tanh"), x)
    yield Case(ops.geluerf, functional.gelu, x)
    yield Case(ops.swish, functional.silu, x)
    yield Case(ops.softplus, functional.softplus, x)
    yield Case(ops.increment_mod, lambda t: (t + 1).fmod(2), fixed(x), 1, 2)
    yield Case(ops.scaled_add, lambda a, b: a.add(b, alpha=0.5), x, x, b=0.5)
    yield Case(ops.logical_and, torch.logical_and, mask, mask)
    yield Case(ops.logical_or, torch.logical_or, mask, mask)
    yield Case(ops.logical_not, torch.logical_not, mask)
    yield Case(ops.where, torch.where, mask, x, x)
    yield Case(ops.cast, lambda t: t.to(torch.float32), x, popxl.float32)
    yield Case(ops.cast, lambda t: t.to(torch.int32), x, popxl.int32, form="int32")


def reductions(shape):
    x, positive, near_one = (
        floats(*shape),
        floats(*shape, low=0.5),
        floats(*shape, low=0.99, high=1.01),
    )
    for form, axis in ("columns", 0), ("rows", 1):
        peers = {
            ops.sum: (torch.sum, x),
            ops.mean: (torch.mean, x),
            ops.prod: (lambda t, dim: t.float().prod(dim).to(t.dtype), near_one),
            ops.var: (lambda t, dim: t.var(dim, correction=0), x),
            ops.max: (torch.amax, x),
            ops.min: (torch.amin, x),
            ops.any: (torch.any, x),
            ops.all: (torch.all, x),
            ops.l1: (lambda t, dim: t.abs().sum(dim), x),
            ops.l2: (lambda t, dim: torch.linalg.vector_norm(t, dim=dim), x),
            ops.sumsquare: (lambda t, dim: t.square().sum(dim), x),
            ops.logsum: (lambda t, dim: t.sum(dim).log(), positive),
            ops.logsumexp: (torch.logsumexp, x),
            ops.cumsum: (torch.cumsum, x),
            ops.median: (lambda t, dim: t.median(dim).values, x),
            ops.argmax: (torch.argmax, x),
            ops.argmin: (torch.argmin, x),
        }
        for op, (peer, operand) in peers.items():
            yield Case(op, lambda t, peer=peer, axis=axis: peer(t, axis), operand, axis, form=form)
    yield Case(ops.sum, torch.sum, x, form="all")
    yield Case(ops.max, torch.amax, x, form="all")
    yield Case(ops.lamb_square, lambda t: t.float().square().sum(), fixed(x))
    yield Case(ops.topk, lambda t: tuple(t.topk(8)), x, 8, 1, True, True)
    yield Case(ops.sort, lambda t: tuple(t.sort(stable=True)), x)
    yield Case(ops.argsort, lambda t: t.argsort(stable=True), x)
    levels = torch.linspace(-2, 2, 9)

    def histogram(t):
        return torch.bucketize(t, levels.to(t.dtype), right=True).ravel().bincount(minlength=10)

    yield Case(ops.histogram, histogram, x, levels.tolist(), False)


def movements(shape, images):
    x, (rows, columns), image = floats(*shape), shape, floats(*images)
    order = 0, 2, 3, 1
    yield Case(ops.reshape, lambda t: t.reshape(columns, rows), x, (columns, rows))
    yield Case(ops.flatten, torch.flatten, x)
    yield Case(ops.squeeze, torch.squeeze, floats(1, *shape))
    yield Case(ops.transpose, torch.t, x)
    yield Case(ops.transpose, lambda t: t.permute(order), image, order, form="channels")
    yield Case(ops.broadcast_to, lambda t: t.expand(shape), floats(columns), shape)
    yield Case(ops.concat, lambda *ts: torch.cat(ts, 1), [x, x], 1)
    yield Case(ops.stack, lambda *ts: torch.stack(ts), [x, x])
    yield Case(ops.split, lambda t: t.chunk(2, 1), x, 2, 1)
    yield Case(ops.slice, lambda t: t[:, 8:-8], x, 8, -8, axis=1)
    yield Case(ops.subsample, lambda t: t[::2, ::2], x, (2, 2))
    yield Case(ops.tril, torch.tril, x)
    yield Case(ops.triu, torch.triu, x)
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    for mode, theirs in modes.items():
        widths = (0, 0), (0, 0), (2, 2), (2, 2)
        yield Case(
            ops.pad,
            lambda t, m=theirs: functional.pad(t, [2] * 4, m),
            image,
            widths,
            mode,
            form=mode,
        )


def indexing(rows, columns):
    x, half = floats(rows, columns), floats(rows // 2, columns)
    some_rows, some_columns = ints(rows // 2, below=rows), ints(columns // 2, below=columns)
    in_each_row, start = ints(rows, columns, below=columns), ints(1, below=rows // 2)
    yield Case(ops.gather, lambda t, i: t.index_select(0, i), x, some_rows, form="rows")
    yield Case(ops.gather, lambda t, i: t.index_select(1, i), x, some_columns, 1, form="columns")
    yield Case(ops.tied_gather, lambda t, i: functional.embedding(i, t), x, some_rows)
    yield Case(
        ops.groupedgather,
        lambda t, i: t[torch.arange(4)[:, None], i],
        floats(4, rows // 4, columns),
        ints(4, rows // 8, below=rows // 4),
        1,
        4,
    )
    yield Case(ops.take_along_axis, lambda t, i: t.gather(1, i), x, in_each_row)
    yield Case(ops.scatter, lambda t, i, v: t.scatter(1, i, v), x, in_each_row, x, 1)
    for ours, theirs in ("sum", "sum"), ("max", "amax"):
        yield Case(
            ops.scatter_reduce,
            lambda v, i, t, how=theirs: t.scatter_reduce(1, i, v, how),
            *(x, in_each_row, ours, x, 1),
            form=ours,
        )
    yield Case(
        ops.scatter_reduce,
        lambda v, i, t: t.index_add(0, i, v),
        *(half, some_rows, "sum", x),
        form="rows",
    )
    window = (0,), (rows // 2,), False
    yield Case(ops.dynamic_slice, lambda t, i: t.narrow(0, i[0], rows // 2), x, start, *window)
    yield Case(
        ops.dynamic_update,
        lambda t, i, new: t.slice_scatter(new, 0, i[0], i[0] + rows // 2),
        *(x, start, half, *window),
    )

    def onehot(labels, values):
        return ops.onehot(labels, popxl.constant(columns), values, 1)

    def off_or_on(labels, values):
        return torch.where(labels[:, None] == torch.arange(columns), values[1], values[0])

    yield Case(onehot, off_or_on, ints(rows, below=columns), floats(2))


def layers(shape, images, classes):
    x, image, (rows, columns) = floats(*shape), floats(*images), shape
    weight, channel = floats(columns), floats(images[1])
    statistic = fixed(floats(images[1], low=0.5))
    logits, labels = floats(*classes), ints(classes[0], below=classes[1])
    for form, axis in ("columns", 0), ("rows", 1):
        for op, peer in (ops.softmax, torch.softmax), (ops.log_softmax, torch.log_softmax):
            yield Case(op, lambda t, f=peer, a=axis: f(t, a), x, axis, flatten=False, form=form)
    yield Case(
        ops.layer_norm, lambda t, *p: functional.layer_norm(t, [columns], *p), x, weight, weight
    )
    yield Case(ops.rms_norm, lambda t, w: functional.rms_norm(t, [columns], w, 1e-5), x, weight)
    yield Case(
        ops.group_norm, lambda t, *p: functional.group_norm(t, 4, *p), image, channel, channel, 4
    )
    for op, trains in (ops.batch_norm_inference, False), (ops.batch_norm_training, True):
        yield Case(
            op,
            lambda t, w, b, mean, var, trains=trains: functional.batch_norm(
                t, mean, var, w, b, trains
            ),
            *(image, channel, channel, statistic, statistic),
        )
    probabilities = fixed(floats(*classes, low=0.01, high=1))
    yield Case(ops.cross_entropy, functional.cross_entropy, logits, labels)
    yield Case(
        ops.nll_loss,
        functional.nll_loss,
        floats(16 * rows, 48),
        ints(16 * rows, below=48),
        log_prob=True,
    )

    def loss_and_gradient(p, labels):
        at = labels[:, None]
        loss = -p.gather(1, at).log().mean()
        return loss, p.scatter_add(1, at, -torch.ones_like(p[:, :1])).div_(len(p))

    yield Case(ops.nll_loss_with_softmax_grad, loss_and_gradient, probabilities, labels)
    yield Case(
        ops.dropout, lambda t, _: functional.dropout(t, 0.1), x, SEED, 0.1, is_compared=False
    )
    yield Case(
        ops.shaped_dropout,
        lambda t, _: functional.dropout1d(t, 0.1),
        *(x, SEED, (rows, 1), 0.1),
        is_compared=False,
    )
    window = (3, 3), (2, 2), (1, 1, 1, 1)
    yield Case(ops.max_pool, lambda t: functional.max_pool2d(t, 3, 2, 1), image, *window)
    yield Case(ops.average_pool, lambda t: functional.avg_pool2d(t, 2), image, (2, 2), (2, 2))
    for ours, theirs in ("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic"):
        yield Case(
            ops.interpolate,
            lambda t, mode=theirs: functional.interpolate(t, scale_factor=2, mode=mode),
            *(floats(images[0] // 2, *images[1:]), (1, 1, 2, 2), ours),
            form=ours,
        )
    boxes, side = 2 * images[1], images[2]
    yield Case(
        ops.roi_align,
        roi_align,
        floats(1, *images[1:]),
        Operand((boxes, 4), 0, side - 2, popxl.float32, has_gradient=False),
        *(ints(boxes, below=1), (7, 7), 1.0, 2),
    )


def roi_align(image, boxes, batch_index):
    """7 x 7 bins of 2 x 2 samples. PyTorch has no such op, and samples badly in half precision."""
    starts, extents = boxes[:, :2, None], (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)[..., None]
    places = (starts + (torch.arange(14) + 0.5) / 14 * extents) * (2 / (image.shape[-1] - 1)) - 1
    grid = torch.stack(torch.broadcast_tensors(places[:, 0, None], places[:, 1, :, None]), -1)
    samples = functional.grid_sample(image.float(), grid.view(1, -1, 14, 2), align_corners=True)
    bins = functional.avg_pool2d(samples, 2).to(image.dtype)
    return bins.view(-1, len(boxes), 7, 7).transpose(0, 1)


def products(shape, images, heads):
    def small(*shape):
        return floats(*shape, low=-0.1, high=0.1)

    x, w = small(shape[0] // 4, shape[1]), small(shape[1], shape[1])
    channels, same = images[1], (1, 1, 1, 1)
    image, kernel = small(images[0] // 2, *images[1:]), small(channels, channels, 3, 3)
    yield Case(ops.matmul, torch.matmul, x, w)
    yield Case(ops.matmul, torch.matmul, small(1, shape[1]), w, form="row")
    equation, q = "bhqd,bhkd->bhqk", floats(*heads, low=-1, high=1)
    yield Case(ops.einsum, lambda *ts: torch.einsum(equation, *ts), equation, q, q)
    yield Case(
        ops.attention,
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        *(q, q, q),
        is_causal=True,
    )
    yield Case(ops.conv, lambda *ts: functional.conv2d(*ts, padding=1), image, kernel, padding=same)
    yield Case(
        ops.conv,
        lambda *ts: functional.conv2d(*ts, padding=3, groups=channels),
        *(image, small(channels, 1, 7, 7)),
        padding=(3, 3, 3, 3),
        groups=channels,
        form="depthwise",
    )
    yield Case(ops.conv_transpose, functional.conv_transpose2d, image, kernel)
    for op, peer, operands in (
        (ops.matmul_pow2scaled, torch.matmul, (x, w)),
        (ops.conv_pow2scaled, functional.conv2d, (image, kernel)),
        (ops.conv_transpose_pow2scaled, functional.conv_transpose2d, (image, kernel)),
    ):
        yield Case(
            op,
            lambda a, b, n, peer=peer: (peer(a.float(), b.float()) * 2.0**n).half(),
            *(float8s(*each.shape) for each in operands),
            NO_SCALE,
        )


def creation(shape, dtype):
    theirs, count = getattr(torch, dtype.name), math.prod(shape)
    yield Case(ops.zeros, lambda: torch.zeros(shape, dtype=theirs), shape, dtype)
    yield Case(ops.init, lambda: torch.zeros(shape, dtype=theirs), shape, dtype)
    yield Case(ops.ones, lambda: torch.ones(shape, dtype=theirs), shape, dtype)
    yield Case(
        ops.arange, lambda: torch.arange(0, 1, 1 / count, dtype=theirs), 0, 1, 1 / count, dtype
    )
    for op, peer in (ops.random_uniform, torch.rand), (ops.random_normal, torch.randn):
        yield Case(
            op,
            lambda _, f=peer: f(shape, dtype=theirs),
            SEED,
            shape,
            dtype=dtype,
            is_compared=False,
        )
    yield Case(
        ops.random_categorical,
        lambda _, t: torch.multinomial(t.softmax(1), 1),
        *(SEED, floats(*shape)),
        is_compared=False,
    )
    yield Case(
        ops.pow2scale_cast_to_fp8,
        lambda t, n: (t * 2.0**n).to(torch.float8_e4m3fnuz),
        *(fixed(floats(*shape)), NO_SCALE, popxl.float8_143),
    )
    yield Case(
        ops.pow2scale_cast_from_fp8,
        lambda t, n: t.to(theirs).mul_(2.0**n),
        *(float8s(*shape), NO_SCALE, dtype),
    )


def updates(shape):
    x, v, (rows, columns) = fixed(floats(*shape)), fixed(floats(*shape, low=0.5)), shape
    yield Case(var_updates.accumulate_, torch.Tensor.add_, x, x)
    yield Case(var_updates.accumulate_square_, lambda t, g: t.addcmul_(g, g, value=0.1), x, x, 0.1)
    yield Case(var_updates.accumulate_mean_, lambda t, g: t.lerp_(g, 0.25), x, x, 3)
    yield Case(var_updates.accumulate_moving_average_, lambda t, g: t.lerp_(g, 0.1), x, x, 0.9)
    yield Case(
        var_updates.accumulate_moving_average_square_,
        lambda t, g: t.mul_(0.9).addcmul_(g, g, value=0.1),
        *(x, x, 0.9),
    )
    yield Case(var_updates.accumulator_scale_, lambda t: t.mul_(-1), x, -1)
    yield Case(var_updates.accumulator_zero_, torch.Tensor.zero_, x)
    yield Case(var_updates.copy_var_update_, torch.Tensor.copy_, x, x)
    yield Case(
        var_updates.sparse_accumulate_,
        lambda t, g, i: t.index_add_(0, i, g),
        *(x, fixed(floats(rows // 2, columns)), ints(rows // 2, below=rows)),
    )
    for op in var_updates.adam_updater, var_updates.lamb_updater:
        yield Case(op, lambda m, v: m / v.sqrt().add_(1e-7), x, v)

    def adamax_updater(m, v, step):
        return var_updates.adamax_updater(m, v, time_step=step)

    def corrected(m, v, step):
        return (m / (v + 1e-7)).div_(1 - 0.9 ** step.add_(1))

    yield Case(adamax_updater, corrected, x, v, ints(below=1))
    norm = Operand((), 1, 2, popxl.float32, has_gradient=False)
    yield Case(
        var_updates.adam_var_update,
        lambda t, g, r1, r2: t.sub_(g, alpha=0.1 * float(np.sqrt(float(r1 / r2)))),
        *(x, x, norm, norm, 0.1),
    )
