"""One token from a model like Llama 3.2 1B, in bfloat16, with a cache of 8192 positions."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.measure import time_steps

HEAD_SIZE, TOKEN = 64, 7


class Sizes(NamedTuple):
    depth: int = 16
    width: int = 2048
    heads: int = 32
    groups: int = 8
    units: int = 8192
    vocabulary: int = 128256
    context: int = 8192


TINY = Sizes(1, 64, 4, 2, 96, 80, 32)


def _shapes(sizes):
    """Return the shapes of the weights, and those of the cache."""
    depth, width, heads, groups, units, vocabulary, context = sizes
    queries, keys = heads * HEAD_SIZE, groups * HEAD_SIZE
    layer = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
    layer |= {"gate": (width, units), "up": (width, units), "down": (units, width)}
    layer |= {"norm1": (width,), "norm2": (width,)}
    weights = {f"{i}.{name}": shape for i in range(depth) for name, shape in layer.items()}
    cache = {f"{i}.{name}": (groups, context, HEAD_SIZE) for i in range(depth) for name in "kv"}
    return weights | {"embedding": (vocabulary, width), "norm": (width,)}, cache


def _filled(shapes):
    """Repeat a short run of random numbers, since drawing a billion would take too long."""
    import ml_dtypes

    noise = np.random.default_rng(0).standard_normal(10007) / 50
    noise, one = noise.astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16(1)
    return {
        name: np.resize(np.roll(noise, i), shape) if len(shape) > 1 else np.full(shape, one)
        for i, (name, shape) in enumerate(shapes.items())
    }


_FREQUENCIES = np.float32(500_000.0 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))


def _logits(x, p, depth, norm, attend, swish, total=lambda x: x):
    """The model after its embedding, given each framework's own functions."""
    for i in range(depth):
        h = norm(x, p[f"{i}.norm1"])
        x = x + total(attend(i, *(h @ p[f"{i}.{name}"] for name in "qkv")) @ p[f"{i}.o"])
        h = norm(x, p[f"{i}.norm2"])
        x = x + total((swish(h @ p[f"{i}.gate"]) * (h @ p[f"{i}.up"])) @ p[f"{i}.down"])
    return norm(x, p["norm"]) @ p["embedding"].T


def build(sizes, replicas=1):
    """Return the Ir, its inputs and the stream of its logits. `sizes` are those of one replica."""
    import popxl
    from popxl import ops

    def rotated(t):
        halves = ops.cast(t, popxl.float32).reshape((-1, 1, 2, HEAD_SIZE // 2))
        turned = halves * cos + halves[:, :, ::-1] * sin
        return ops.cast(turned, t.dtype).reshape((-1, 1, HEAD_SIZE))

    def attend(i, q, k, v):
        stored = cache[f"{i}.k"], cache[f"{i}.v"]
        for old, new in zip(stored, (rotated(k), v.reshape((-1, 1, HEAD_SIZE))), strict=True):
            ops.dynamic_update_(old, position, new, axes=[1], sizes=[1], no_overlap=True)
        return ops.attention(rotated(q), *stored, is_seen).reshape((1, -1))

    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        p, cache = (
            {name: popxl.variable(data) for name, data in _filled(shapes).items()}
            for shapes in _shapes(sizes)
        )
        inputs = {popxl.h2d_stream((1,), popxl.int32): x for x in _inputs(sizes)}
        token, position = map(ops.host_load, inputs)
        is_seen = ops.less_equal(popxl.constant(np.arange(sizes.context)), position)
        angles = ops.cast(position, popxl.float32) * _FREQUENCIES[None]
        cos, sin = ops.cos(angles), ops.sin(angles) * np.float32([[-1], [1]])
        x, total = ops.gather(p["embedding"], token), ops.collectives.replicated_all_reduce
        logits = _logits(x, p, sizes.depth, ops.rms_norm, attend, ops.swish, total)
        stream = popxl.d2h_stream(logits.shape, logits.dtype)
        ops.host_store(stream, logits)
    return ir, inputs, stream


def _inputs(sizes):
    return np.int32([TOKEN]), np.int32([sizes.context - 2])


def _timed(step):
    return time_steps(lambda: np.float32(step()[0, :256]).std()) | {"tolerance": 2e-2}


def in_popxl(tiny=False):
    import popxl

    ir, inputs, logits = build(TINY if tiny else Sizes())
    with popxl.Session(ir, "auto", weights_to_host_on_exit=False) as session:
        return _timed(lambda: session.run(inputs)[logits])


def jax_step(sizes):
    """Return the jitted step and its arguments."""
    import jax
    import jax.numpy as jnp

    def norm(x, weight):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.square(wide).mean() + 1e-5) * weight).astype(x.dtype)

    def decode(cache, p, token, position):
        def rotated(t):
            halves = t.astype(jnp.float32).reshape(-1, 1, 2, HEAD_SIZE // 2)
            turned = halves * cos + halves[:, :, ::-1] * sin
            return turned.astype(t.dtype).reshape(-1, 1, HEAD_SIZE)

        def attend(i, q, k, v):
            names = f"{i}.k", f"{i}.v"
            for name, new in zip(names, (rotated(k), v.reshape(-1, 1, HEAD_SIZE)), strict=True):
                cache[name] = jax.lax.dynamic_update_slice_in_dim(cache[name], new, position[0], 1)
            keys, values = (cache[name] for name in names)
            rows = rotated(q).reshape(sizes.groups, -1, HEAD_SIZE)
            scores = jnp.matmul(rows, keys.mT, preferred_element_type=jnp.float32)
            weights = jax.nn.softmax(jnp.where(is_seen, scores * HEAD_SIZE**-0.5, -jnp.inf))
            return (weights.astype(values.dtype) @ values).reshape(1, -1)

        is_seen, angles = jnp.arange(sizes.context) <= position, position * _FREQUENCIES[None]
        cos, sin = jnp.cos(angles), jnp.sin(angles) * np.float32([[-1], [1]])
        return cache, _logits(p["embedding"][token], p, sizes.depth, norm, attend, jax.nn.silu)

    p, cache = (jax.device_put(_filled(shapes)) for shapes in _shapes(sizes))
    return jax.jit(decode, donate_argnums=0), cache, p, *_inputs(sizes)


def in_jax(tiny=False):
    jitted, cache, *others = jax_step(TINY if tiny else Sizes())

    def step():
        nonlocal cache
        cache, logits = jitted(cache, *others)
        return np.asarray(logits)

    return _timed(step)


def reading(tiny=False):
    """The limit: one pass over as many bytes as the weights and the cache have."""
    import jax

    shapes = [shape for each in _shapes(TINY if tiny else Sizes()) for shape in each.values()]
    x = jax.numpy.ones(sum(map(math.prod, shapes)) // 2, np.float32)
    total = jax.jit(jax.numpy.sum)
    return time_steps(lambda: np.asarray(total(x))) | {"is_a_limit": True}
