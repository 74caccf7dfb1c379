"""A training step in the add-ons' manner, and the same in plain JAX.

The weights of a stack of blocks, and Adam's moments, stay on the host. One loop loads each block
and runs it. A second loads it again, recomputes it, and updates it by its gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedVariableFactories
from popxl_addons.layers import LayerNorm, Linear
from popxl_addons.optimizers import AdamOptimizerStep
from tests.addons.gpt import call, for_each_layer
from tests.programs import store

LAYERS, SEQUENCES, LENGTH, WIDTH, HEADS, RATE = 4, 6, 1024, 1024, 16, 1e-3
ROWS = SEQUENCES * LENGTH, WIDTH
BY_HEAD = SEQUENCES, LENGTH, HEADS, WIDTH // HEADS


class Block(addons.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = LayerNorm(), LayerNorm()
        self.qkv, self.out = Linear(3 * WIDTH), Linear(WIDTH)
        self.up, self.down = Linear(4 * WIDTH), Linear(WIDTH)

    def build(self, x):
        parts = ops.split(self.qkv(self.norm1(x)), 3, axis=1)
        q, k, v = (t.reshape(BY_HEAD).transpose((0, 2, 1, 3)) for t in parts)
        mixed = ops.attention(q, k, v, is_causal=True).transpose((0, 2, 1, 3))
        x = x + self.out(mixed.reshape(ROWS))
        return x + self.down(ops.gelu(self.up(self.norm2(x))))


def in_popxl(dtype):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = ops.host_load(popxl.h2d_stream(ROWS, dtype))
        factories, forward = Block().create_graph(x)
        backward = addons.autodiff(forward)
        adam, optimizers, moments = AdamOptimizerStep(cache=True), {}, {}
        for key, weight in forward.args.to_dict().items():
            moments[key], optimizers[key] = adam.create_graph(weight, weight, lr=RATE)
        factories = NamedVariableFactories(
            fwd=factories, optim=NamedVariableFactories.from_dict(moments)
        )
        buffers = addons.named_variable_buffers(factories, LAYERS, shard_over_dict=False)
        for layer in range(LAYERS):
            factories.init_remote(buffers, layer, f"block.{layer}", empty=True)
        load_weights, load_all = map(addons.load_remote_graph, (buffers.fwd, buffers))
        store_all, saved = (
            addons.store_remote_graph(buffers),
            popxl.remote_buffer(ROWS, dtype, LAYERS),
        )

        def run(layer, x):
            ops.remote_store(saved, layer, x)
            return forward.bind(call(load_weights, None, layer)).call(x)[:1]

        def update(turn, grad):
            layer = LAYERS - 1 - turn
            state = call(load_all, None, layer)
            site = forward.bind(state.fwd).call_with_info(ops.remote_load(saved, layer))
            grads = backward.call(grad, args=backward.grad_graph_info.inputs_dict(site))
            grad_of = dict(zip(forward.graph.inputs, grads, strict=True))
            for key, optimizer in optimizers.items():
                optimizer.bind(state.optim[key]).call(state.fwd[key], grad_of[forward.args[key]])
            store_all.bind(state).call(layer)
            return grads[:1]

        store(*for_each_layer(LAYERS, update, *for_each_layer(LAYERS, run, x)))
    return ir


def _block(p, x):
    def norm(name, x):
        normal = jax.nn.standardize(x.astype(np.float32), epsilon=1e-5)
        return (normal * p[name][0] + p[name][1]).astype(x.dtype)

    def linear(name, x):
        return x @ p[name][0] + p[name][1]

    q, k, v = (t.reshape(BY_HEAD) for t in jnp.split(linear("qkv", norm("norm1", x)), 3, axis=1))
    x = x + linear("out", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(ROWS))
    return x + linear("down", jax.nn.gelu(linear("up", norm("norm2", x))))


def _load(tables, layer):
    rows = jax.tree.map(lambda table: lax.dynamic_index_in_dim(table, layer), tables)
    return jax.tree.map(lambda row: jax.device_put(row, jax.memory.Space.Device)[0], rows)


def _store(tables, rows, layer):
    def one(table, row):
        row = jax.device_put(row[None], jax.memory.Space.Host)
        return lax.dynamic_update_index_in_dim(table, row, layer, 0)

    return jax.tree.map(one, tables, rows)


def _step(state, saved, x):
    def run(layer, carry):
        saved, x = carry
        return _store(saved, x, layer), _block(_load(state[0], layer), x)

    def adam(weight, m, v, count):
        update = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-5)
        return (weight - RATE * (update + 0.01 * weight)).astype(weight.dtype)

    def update(turn, carry):
        (state, grad), layer = carry, LAYERS - 1 - turn
        p, m, v, counts = _load(state, layer)
        grads, grad = jax.vjp(_block, p, _load(saved, layer))[1](grad)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g.astype(m.dtype), m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g.astype(v.dtype) ** 2, v, grads)
        counts = jax.tree.map(lambda count: count + 1, counts)
        return _store(state, (jax.tree.map(adam, p, m, v, counts), m, v, counts), layer), grad

    saved, x = lax.fori_loop(0, LAYERS, run, (saved, x))
    return *lax.fori_loop(0, LAYERS, update, (state, x)), saved


def in_jax(dtype):
    """Return the jitted step and the types of its arguments."""
    device = NamedSharding(Mesh(jax.devices("cpu")[:1], ["x"]), PartitionSpec())
    host = device.with_memory_kind("pinned_host")
    shapes = {"norm1": (WIDTH,), "norm2": (WIDTH,), "qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH,) * 2}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}

    def table(shape, dtype):
        return jax.ShapeDtypeStruct((LAYERS, *shape), dtype, sharding=host)

    state = tuple(
        {name: (table(shape, each), table(shape[-1:], each)) for name, shape in shapes.items()}
        for each in (dtype, np.float32, np.float32)
    )
    state += (dict.fromkeys(shapes, (table((), np.float32),) * 2),)  # As the add-ons count steps.
    jitted = jax.jit(_step, donate_argnums=(0, 1), out_shardings=(host, device, host))
    return jitted, state, table(ROWS, dtype), jax.ShapeDtypeStruct(ROWS, dtype)
