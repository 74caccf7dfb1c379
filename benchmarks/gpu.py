"""The comparisons for a GPU. With `tiny`, they shrink so that any device can check them."""

import importlib
import importlib.util

import jax
import numpy as np

import popxl
from benchmarks.measure import time_steps
from popxl import ops
from popxl.fp8_utils import host_pow2scale_cast_to_fp8


def find():
    """Return the name of JAX's first GPU, if any, and whether PyTorch can use one too."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return {"name": None, "has_torch": False}
    has_torch = importlib.util.find_spec("torch") is not None
    return {
        "name": device.device_kind,
        "has_torch": has_torch and importlib.import_module("torch").cuda.is_available(),
    }


def _signs(*shape):
    """Return values that every float type holds exactly."""
    return np.random.default_rng(shape).integers(-1, 2, shape, np.int8).astype(np.float16)


def _time_total(ir, t, **settings):
    """Time the runs of `ir`, which sends only the mean square of `t` to the host."""
    with ir.main_graph:
        t = ops.cast(t, popxl.float32)
        stream = popxl.d2h_stream((), popxl.float32)
        ops.host_store(stream, ops.mean(t * t))
    with popxl.Session(ir, "auto", weights_to_host_on_exit=False, **settings) as session:
        return time_steps(lambda: session.run()[stream])


def products(dtype, allow_tf32=False, tiny=False):
    """Eight products of square matrices, added up."""
    size, dtype = 64 if tiny else 8192, getattr(popxl, dtype)
    is_float8 = dtype is popxl.float8_143

    def matrix(data):
        data = host_pow2scale_cast_to_fp8(data, dtype, 0, True) if is_float8 else data
        return popxl.variable(data, dtype)

    ir = popxl.Ir()
    with ir.main_graph:
        data = _signs(size, size)
        rhs, total = matrix(data), None
        for i in range(8):
            lhs = matrix(np.roll(data, i + 1, 0))
            y = ops.matmul_pow2scaled(lhs, rhs, popxl.constant(0)) if is_float8 else lhs @ rhs
            total = y if total is None else total + y
    return _time_total(ir, total, allow_tf32=allow_tf32)


def layers(is_remote, tiny=False):
    """Sixteen layers of 128 MB, with enough rows that each takes longer than its copy."""
    count, size, rows = (3, 64, 32) if tiny else (16, 8192, 16384)
    first = _signs(size, size) * np.float16((3 / size) ** 0.5)
    weights = [np.roll(first, i, 0) for i in range(count)]
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable(_signs(rows, size))
        if is_remote:
            buffer = popxl.remote_buffer((size, size), popxl.float16, count)
            for i, weight in enumerate(weights):
                popxl.remote_variable(weight, buffer, i)

            def layer(x, i):
                return ops.relu(x @ ops.remote_load(buffer, i)), i + 1

            start = popxl.constant(0)
            x, _ = ops.repeat(ir.create_graph(layer, x, start), count, x, start)
        else:
            for weight in weights:
                x = ops.relu(x @ popxl.variable(weight))
    return _time_total(ir, x)


def _elements(tiny):
    return 1 << (18 if tiny else 26)


def to_the_host(way, tiny=False):
    """Move 256 MB of float32 that a run has just changed, as an output or by a download."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weight = popxl.variable(np.zeros(_elements(tiny), np.float32))
        weight += 1
        if way == "output":
            stream = popxl.d2h_stream(weight.shape, weight.dtype)
            ops.host_store(stream, weight)

    def download():
        session.run()
        return session.get_tensor_data(weight)[-1]

    with popxl.Session(ir, "auto") as session:
        return time_steps((lambda: session.run()[stream][-1]) if way == "output" else download)


def to_the_host_in_jax(is_pinned, tiny=False):
    x = jax.numpy.zeros(_elements(tiny), np.float32)
    bump, pinned = jax.jit(lambda x: x + 1), x.sharding.with_memory_kind("pinned_host")

    def step():
        nonlocal x
        x = bump(x)
        return np.asarray(jax.device_put(x, pinned) if is_pinned else x)[-1]

    return time_steps(step)
