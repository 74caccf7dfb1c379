"""Single ops on narrow types, and the ops that pick a token from a vocabulary."""

import functools

import ml_dtypes
import numpy as np

import popxl
from benchmarks.measure import time_steps
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    group_quantize_decompress_numpy,
)

VOCABULARY = 50257


def whole_numbers(shape, dtype):
    """Return values from -2 to 2, which every type holds, and whose sums hardly round."""
    values = np.random.default_rng(0).integers(-2, 3, shape, np.int8)
    return values.astype(getattr(ml_dtypes, dtype, dtype))


def time_on_variables(function, *arrays, seconds=1.0):
    """Time `function` of variables. The first element of its result is what gets compared."""
    ir, variable = popxl.Ir(), functools.partial(popxl.variable, downcast=False)
    with ir.main_graph, popxl.in_sequence():
        result = function(*(a() if callable(a) else variable(a) for a in arrays))
        stream = popxl.d2h_stream(result.shape, result.dtype)
        ops.host_store(stream, result)
    with popxl.Session(ir, "cpu") as session:
        return time_steps(lambda: session.run()[stream].flat[0], seconds)


def decode(dtype, rows=1, transposed=False):
    """Pass `rows` tokens through eight layers, twice in a loop."""
    width, hidden = 1024, 4096

    def layer(x, up, down):
        up, down = (up.T, down.T) if transposed else (up, down)
        return x + ops.tanh(x @ up) @ down

    def step(x, *weights):
        callee = popxl.gir().create_graph(layer, x, *weights[:2])
        for pair in zip(weights[::2], weights[1::2], strict=True):
            (x,) = ops.call(callee, x, *pair)
        return x

    def loop(*operands):
        return ops.repeat(popxl.gir().create_graph(step, *operands), 2, *operands)[0]

    def matrix(*shape):
        w = whole_numbers(shape, dtype)
        w /= w.dtype.type(1024)
        return np.ascontiguousarray(w.T) if transposed else w

    weights = [matrix(width, hidden), matrix(hidden, width)] * 8
    x = np.ones((rows, width), weights[0].dtype)
    return time_on_variables(loop, x, *weights) | {"tolerance": 0.05}


def one_row(dim=None):
    """Pass a row through 16 matrices, which are compressed along `dim` if that is given."""
    parts = group_quantize_compress_numpy(whole_numbers((4096, 4096), "f") / 90, 64, dim or 0)
    if dim is None:
        parts = [group_quantize_decompress_numpy(*parts, 0)]

    def layers(x):
        for _ in range(16):
            own = [popxl.variable(part.copy()) for part in parts]
            x = x @ (own[0] if dim is None else group_quantize_decompress(*own, dim))
        return ops.mean(ops.cast(x, popxl.float32) ** 2)

    return time_on_variables(layers, np.ones((1, 4096), np.float16)) | {"tolerance": 0.5}


def _caches(tokens):
    """Return the float16 keys and values of 16 layers of a 7B model."""
    return [whole_numbers((32, tokens, 128), "float16")] * 32


def one_query():
    def layers(query, is_filled, *caches):
        for key, value in zip(caches[::2], caches[1::2], strict=True):
            query = ops.attention(query, key, value, is_filled)
        return query

    query, caches = np.ones((32, 1, 128), np.float16), map(np.copy, _caches(2048))
    return time_on_variables(layers, query, np.arange(2048)[None] < 1024, *caches)


def filled_part():
    """Time the fastest way that we know to read as many bytes: a row times a matrix."""

    def layers(x, *caches):
        for cache in caches:
            x = ops.tanh(x @ cache.reshape((-1, 2048)).T)
        return x

    arrays = np.ones((1, 2048), np.float16), *map(np.copy, _caches(1024))
    return time_on_variables(layers, *arrays) | {"is_a_limit": True}


def square_matmul(dtype):
    a = whole_numbers((1024, 1024), dtype)
    wide = popxl.int32 if dtype == "int8" else None
    return time_on_variables(lambda x, y: ops.matmul(x, y, output_type=wide), a, a)


def write_rows(dtype):
    """Write 64 rows of a large variable, in a loop."""
    dtype = getattr(popxl, dtype)

    def zeros(*shape):
        data = np.zeros(shape, np.float32)
        if dtype is popxl.float8_143:
            data = popxl.fp8_utils.host_pow2scale_cast_to_fp8(data, dtype, 0)
        return lambda: popxl.variable(data, dtype)

    def step(position, table: popxl.TensorByRef, row):
        ops.dynamic_update_(table, position, row, [0], [1], True)
        return position + 1

    def loop(*operands):
        return ops.repeat(popxl.gir().create_graph(step, *operands), 64, *operands)[0]

    return time_on_variables(loop, np.int32([5]), zeros(40000, 256), zeros(1, 256))


def _logits(dtype):
    logits = np.random.default_rng(0).standard_normal((8, VOCABULARY))
    return logits.astype(getattr(ml_dtypes, dtype, dtype))


SELECTIONS = {
    "topk": lambda x: ops.topk(x, 50, 1, True, True)[0],
    "median": lambda x: ops.median(x, 1),
    "cumsum": lambda x: ops.cumsum(x, 1),
    "argmax": lambda x: ops.argmax(x, 1),
}


def select_in_popxl(op, dtype):
    return time_on_variables(SELECTIONS[op], _logits(dtype), seconds=0.3)


def select_in_torch(op, dtype):
    import torch

    x = torch.from_numpy(_logits(dtype).astype(np.float64)).to(getattr(torch, dtype))
    select = {
        "topk": lambda: x.topk(50, 1)[0],
        "median": lambda: x.median(1)[0],
        "cumsum": lambda: x.cumsum(1),
        "argmax": lambda: x.argmax(1),
    }[op]
    return time_steps(lambda: select().flatten()[0], 0.3)
