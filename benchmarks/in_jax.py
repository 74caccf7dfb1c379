"""The training steps in idiomatic JAX: jitted, with donated state and NHWC images."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from benchmarks import workloads
from benchmarks.measure import time_steps
from benchmarks.workloads import ADAM, HEADS, SEQUENCE, WIDTH


def dense(x, p, name):
    return x @ p[f"{name}.w"] + p[f"{name}.b"]


def mlp(x, p):
    return dense(jax.nn.relu(dense(jax.nn.relu(dense(x, p, "dense0")), p, "dense1")), p, "dense2")


def conv_net(x, p, model):
    layout = ("NHWC", "HWIO", "NHWC")
    for i, (_, groups, pools) in enumerate(workloads.CONVOLUTIONS[model]):
        x = lax.conv_general_dilated(
            x, p[f"conv{i}.w"], (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
        )
        x = jax.nn.relu(x + p[f"conv{i}.b"])
        if pools:
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return dense(x.reshape(len(x), -1), p, "dense")


def transformer(tokens, p):
    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scale = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return centred * scale * p[f"{name}.w"] + p[f"{name}.b"]

    def heads(x):
        return x.reshape(-1, SEQUENCE, HEADS, WIDTH // HEADS).transpose(0, 2, 1, 3)

    mask = jnp.asarray(workloads.causal_mask())
    x = (p["tokens"][tokens] + p["positions"]).reshape(-1, WIDTH)
    for i in range(workloads.layers_in(p)):
        q, k, v = map(heads, jnp.split(dense(norm(x, f"{i}.norm1"), p, f"{i}.qkv"), 3, axis=1))
        scores = q @ k.swapaxes(2, 3) * (WIDTH // HEADS) ** -0.5 + mask
        mixed = (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
        x = x + dense(mixed, p, f"{i}.out")
        x = x + dense(jax.nn.gelu(dense(norm(x, f"{i}.norm2"), p, f"{i}.up")), p, f"{i}.down")
    return dense(norm(x, "norm"), p, "head")


MODELS = {"mlp": mlp, "transformer": transformer} | {
    name: functools.partial(conv_net, model=name) for name in workloads.CONVOLUTIONS
}


def loss(p, x, labels, model):
    log_probs = jax.nn.log_softmax(MODELS[model](x, p))
    return -jnp.take_along_axis(log_probs, labels[:, None], axis=1).mean()


def sgd(state, grads):
    return (jax.tree.map(lambda w, g: w - workloads.LEARNING_RATE * g, state[0], grads),)


def adam(state, grads):
    p, m, v, t = state
    beta1, beta2, t = ADAM["beta1"], ADAM["beta2"], t + 1
    m = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, m, grads)
    v = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, v, grads)
    m_scale, v_scale = 1 / (1 - beta1**t), 1 / (1 - beta2**t)

    def updated(w, m, v):
        return w - ADAM["rate"] * m * m_scale / (jnp.sqrt(v * v_scale) + ADAM["epsilon"])

    return jax.tree.map(updated, p, m, v), m, v, t


def build(model, workload, loop=1, replicas=1):
    """Return the jitted `(state, x, labels) -> (state, losses)`, and its first arguments."""
    p, x, labels = workload
    if model in workloads.CONVOLUTIONS:
        p = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in p.items()}
        p["dense.w"] = p["dense.w"].reshape(-1, 64, 10).swapaxes(0, 1).reshape(-1, 10)
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    state = (p,)
    if model == "transformer":
        state += (*(jax.tree.map(np.zeros_like, p) for _ in range(2)), np.float32(0))

    def step(state, data):
        value, grads = jax.value_and_grad(loss)(state[0], *data, model)
        if replicas > 1:
            grads = lax.pmean(grads, "replicas")
        return (adam if model == "transformer" else sgd)(state, grads), value[None]

    data = (x, labels)
    if loop > 1:
        step, data = functools.partial(lax.scan, step), tuple(np.stack([a] * loop) for a in data)
    if replicas > 1:
        jax.config.update("jax_num_cpu_devices", replicas)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("replicas",))
        specs = (PartitionSpec(), PartitionSpec("replicas"))
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return jax.jit(step, donate_argnums=0), state, data


def train(model, loop=1, replicas=1):
    jitted, state, data = build(model, workloads.make(model), loop, replicas)

    def step():
        nonlocal state
        state, losses = jitted(state, data)
        return np.asarray(losses).mean()

    return time_steps(step)
