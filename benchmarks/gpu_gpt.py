"""A training step of a GPT in half precision, in three frameworks, on a GPU if there is one."""

from typing import NamedTuple

import numpy as np

from benchmarks.measure import time_steps

RATE, HEAD_SIZE = 0.1, 64


class Sizes(NamedTuple):
    sequences: int
    length: int
    depth: int = 12
    width: int = 768
    vocabulary: int = 50304
    dtype: str = "bfloat16"


def _sizes(sequences, length, tiny):
    return Sizes(sequences, length // 64, 1, 128, 96) if tiny else Sizes(sequences, length)


def _workload(sizes):
    """Return the weights by name, the tokens and their labels."""
    sequences, length, depth, width, vocabulary, _ = sizes
    rng = np.random.default_rng(0)
    shapes = {"embedding": (vocabulary, width), "positions": (length, width)}
    norms = ["norm"]
    for i in range(depth):
        shapes |= {f"{i}.qkv": (width, 3 * width), f"{i}.out": (width, width)}
        shapes |= {f"{i}.up": (width, 4 * width), f"{i}.down": (4 * width, width)}
        norms += [f"{i}.norm1", f"{i}.norm2"]
    weights = {name: rng.standard_normal(each, np.float32) / 50 for name, each in shapes.items()}
    for name in norms:
        weights |= {
            f"{name}.w": np.ones(width, np.float32),
            f"{name}.b": np.zeros(width, np.float32),
        }
    tokens = rng.integers(vocabulary, size=(sequences, length + 1), dtype=np.int32)
    return weights, tokens[:, :-1].copy(), tokens[:, 1:].ravel()


def _logits(x, p, depth, norm, attend, gelu):
    """The model after its embedding, given each framework's own functions."""
    for i in range(depth):
        x = (
            x
            + attend(norm(x, p[f"{i}.norm1.w"], p[f"{i}.norm1.b"]) @ p[f"{i}.qkv"]) @ p[f"{i}.out"]
        )
        x = x + gelu(norm(x, p[f"{i}.norm2.w"], p[f"{i}.norm2.b"]) @ p[f"{i}.up"]) @ p[f"{i}.down"]
    return norm(x, p["norm.w"], p["norm.b"]) @ p["embedding"].T


def _timed(step):
    # The frameworks round to bfloat16 in different places.
    return time_steps(step) | {"tolerance": 1e-2}


def build(sizes, replicas=1):
    """Return the Ir, one replica's inputs and the stream of its loss. Attention is written out."""
    import popxl
    from popxl import ops

    first_weights, tokens, labels = _workload(sizes)
    (sequences, length, depth, *_), dtype = sizes, getattr(popxl, sizes.dtype)

    def loss(tokens, labels, **p):
        mask = popxl.constant(np.triu(np.full((length, length), -1e4, np.float32), 1), dtype)

        def attend(qkv):
            q, k, v = (
                t.reshape((sequences, length, -1, HEAD_SIZE)).transpose((0, 2, 1, 3))
                for t in ops.split(qkv, 3, axis=1)
            )
            scores = q @ k.transpose((0, 1, 3, 2)) * HEAD_SIZE**-0.5 + mask
            return (ops.softmax(scores, -1) @ v).transpose((0, 2, 1, 3)).reshape(x.shape)

        x = (ops.gather(p["embedding"], tokens) + p["positions"]).reshape((sequences * length, -1))
        logits = ops.cast(_logits(x, p, depth, ops.layer_norm, attend, ops.gelu), popxl.float32)
        return ops.nll_loss(ops.log_softmax(logits, -1), labels, log_prob=True)

    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        weights = {name: popxl.variable(w, dtype) for name, w in first_weights.items()}
        inputs = {popxl.h2d_stream(array.shape, popxl.int32): array for array in (tokens, labels)}
        data = list(map(ops.host_load, inputs))
        graph = ir.create_graph(loss, *data, **weights)
        gradient = popxl.transforms.autodiff(graph, grads_required=graph.inputs[2:])
        site = ops.call_with_info(graph, *data, *weights.values())
        grads = ops.call(gradient.graph, 1.0, inputs_dict=gradient.inputs_dict(site))
        for weight, grad in zip(weights.values(), grads, strict=True):
            total = ops.collectives.replicated_all_reduce(grad) if replicas > 1 else grad
            ops.scaled_add_(weight, total, b=-RATE / replicas)
        losses = popxl.d2h_stream((), popxl.float32)
        ops.host_store(losses, site.outputs[0])
    return ir, inputs, losses


def in_popxl(sequences, length, tiny=False):
    import popxl

    ir, inputs, losses = build(_sizes(sequences, length, tiny))
    with popxl.Session(ir, "auto", weights_to_host_on_exit=False) as session:
        return _timed(lambda: session.run(inputs)[losses])


def jax_step(sizes, kernel):
    """Return the jitted step and its arguments, with JAX's attention by "xla" or by "cudnn"."""
    import jax
    import jax.numpy as jnp

    (first_weights, tokens, labels), depth = _workload(sizes), sizes.depth

    def norm(x, weight, bias):
        normal = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
        return (normal * weight + bias).astype(x.dtype)

    def attend(qkv):
        q, k, v = (t.reshape(*tokens.shape, -1, HEAD_SIZE) for t in jnp.split(qkv, 3, axis=1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        return mixed.reshape(tokens.size, -1)

    def loss(p, tokens, labels):
        x = (p["embedding"][tokens] + p["positions"]).reshape(tokens.size, -1)
        logits = _logits(x, p, depth, norm, attend, jax.nn.gelu).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()

    def update(p, tokens, labels):
        value, grads = jax.value_and_grad(loss)(p, tokens, labels)
        return jax.tree.map(lambda w, g: w - RATE * g, p, grads), value

    p = {name: jnp.asarray(w, sizes.dtype) for name, w in first_weights.items()}
    return jax.jit(update, donate_argnums=0), p, tokens, labels


def in_jax(sequences, length, tiny=False):
    import jax

    kernel = "xla" if jax.default_backend() == "cpu" else "cudnn"
    jitted, p, tokens, labels = jax_step(_sizes(sequences, length, tiny), kernel)

    def step():
        nonlocal p
        p, value = jitted(p, tokens, labels)
        return np.asarray(value)

    return _timed(step)


def in_torch(sequences, length, tiny=False, compiled=False):
    import torch
    from torch.nn import functional

    sizes = _sizes(sequences, length, tiny)
    (first_weights, tokens, labels), depth = _workload(sizes), sizes.depth
    device = "cuda" if torch.cuda.is_available() else "cpu"
    p = {
        name: torch.tensor(w, dtype=torch.bfloat16, device=device, requires_grad=True)
        for name, w in first_weights.items()
    }
    optimizer, shape = torch.optim.SGD(p.values(), RATE), tokens.shape

    def norm(x, weight, bias):
        return functional.layer_norm(x, weight.shape, weight, bias)

    def attend(qkv):
        q, k, v = (t.reshape(*shape, -1, HEAD_SIZE).transpose(1, 2) for t in qkv.chunk(3, dim=1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).reshape(len(qkv), -1)

    def gelu(x):
        return functional.gelu(x, approximate="tanh")

    def loss(tokens, labels):
        x = (functional.embedding(tokens, p["embedding"]) + p["positions"]).flatten(0, 1)
        return functional.cross_entropy(_logits(x, p, depth, norm, attend, gelu).float(), labels)

    if compiled:
        loss = torch.compile(loss)

    def step():
        optimizer.zero_grad()
        value = loss(*(torch.from_numpy(array).to(device).long() for array in (tokens, labels)))
        value.backward()
        optimizer.step()
        return value.item()

    return _timed(step)
