"""The training steps in PopXL, written as its user guide would."""

import functools

import numpy as np

import popxl
from benchmarks import workloads
from benchmarks.measure import time_steps
from benchmarks.workloads import ADAM, HEADS, SEQUENCE, WIDTH
from popxl import ops


def dense(x, p, name):
    return x @ p[f"{name}.w"] + p[f"{name}.b"]


def mlp(x, p):
    return dense(ops.relu(dense(ops.relu(dense(x, p, "dense0")), p, "dense1")), p, "dense2")


def conv_net(x, p, model):
    for i, (channels, groups, pools) in enumerate(workloads.CONVOLUTIONS[model]):
        x = ops.conv(x, p[f"conv{i}.w"], padding=(1, 1, 1, 1), groups=groups)
        x = ops.relu(x + p[f"conv{i}.b"].reshape((channels, 1, 1)))
        if pools:
            x = ops.max_pool(x, (2, 2), (2, 2))
    return dense(x.reshape((len(x), -1)), p, "dense")


def transformer(tokens, p):
    def norm(x, name):
        return ops.layer_norm(x, p[f"{name}.w"], p[f"{name}.b"])

    def heads(x):
        return x.reshape((-1, SEQUENCE, HEADS, WIDTH // HEADS)).transpose((0, 2, 1, 3))

    mask = popxl.constant(workloads.causal_mask())
    x = (ops.gather(p["tokens"], tokens) + p["positions"]).reshape((-1, WIDTH))
    for i in range(workloads.layers_in(p)):
        q, k, v = map(heads, ops.split(dense(norm(x, f"{i}.norm1"), p, f"{i}.qkv"), 3, axis=1))
        scores = q @ k.transpose((0, 1, 3, 2)) * (WIDTH // HEADS) ** -0.5 + mask
        mixed = (ops.softmax(scores, -1) @ v).transpose((0, 2, 1, 3)).reshape(x.shape)
        x = x + dense(mixed, p, f"{i}.out")
        x = x + dense(ops.gelu(dense(norm(x, f"{i}.norm2"), p, f"{i}.up")), p, f"{i}.down")
    return dense(norm(x, "norm"), p, "head")


MODELS = {"mlp": mlp, "transformer": transformer} | {
    name: functools.partial(conv_net, model=name) for name in workloads.CONVOLUTIONS
}


def differentiate(ir, model, x, weights):
    """Return the model's graph and its gradient. `x` and `weights` need only give types."""

    def loss(x, labels, **p):
        return ops.nll_loss(ops.log_softmax(MODELS[model](x, p), -1), labels, log_prob=True)

    rows = x.shape[0] * (SEQUENCE if model == "transformer" else 1)
    graph = ir.create_graph(loss, x, popxl.TensorSpec((rows,), popxl.int32), **weights)
    return graph, popxl.transforms.autodiff(graph, grads_required=graph.inputs[2:])


def sgd(weights, grads):
    for weight, grad in zip(weights, grads, strict=True):
        ops.scaled_add_(weight, grad, b=-workloads.LEARNING_RATE)


def adam(weights, grads):
    for weight, grad in zip(weights, grads, strict=True):
        m, v = (popxl.variable(np.zeros(weight.shape, np.float32)) for _ in range(2))
        ops.var_updates.accumulate_moving_average_(m, grad, ADAM["beta1"])
        ops.var_updates.accumulate_moving_average_square_(v, grad, ADAM["beta2"])
        update = ops.var_updates.adam_updater(
            m, v, None, popxl.variable(0.0), 0.0, ADAM["beta1"], ADAM["beta2"], ADAM["epsilon"]
        )
        ops.scaled_add_(weight, update, b=-ADAM["rate"])


def build(model, workload, loop=1, replicas=1):
    """Return the Ir of `loop` training steps, its inputs and the stream of its losses."""
    first_weights, *data = workload
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = loop
    with ir.main_graph, popxl.in_sequence():
        weights = {name: popxl.variable(w, name=name) for name, w in first_weights.items()}
        inputs = {}
        for array in data:
            shape = (len(array) // replicas, *array.shape[1:])
            stream = popxl.h2d_stream(shape, popxl.dtype.as_dtype(array))
            array = array.reshape(replicas, *shape) if replicas > 1 else array
            inputs[stream] = np.stack([array] * loop) if loop > 1 else array
        losses = popxl.d2h_stream((), popxl.float32)
        graph, gradient = differentiate(ir, model, next(iter(inputs)).spec, weights)

        def step(*weights: popxl.TensorByRef):
            site = ops.call_with_info(graph, *map(ops.host_load, inputs), *weights)
            grads = ops.call(gradient.graph, 1.0, inputs_dict=gradient.inputs_dict(site))
            if replicas > 1:
                grads = [ops.collectives.replicated_all_reduce(grad, "mean") for grad in grads]
            (adam if model == "transformer" else sgd)(weights, grads)
            ops.host_store(losses, site.outputs[0])

        if loop > 1:
            ops.repeat(ir.create_graph(step, *weights.values()), loop, *weights.values())
        else:
            step(*weights.values())
    return ir, inputs, losses


def train(model, loop=1, replicas=1, placement=None):
    ir, inputs, losses = build(model, workloads.make(model), loop, replicas)
    with popxl.Session(ir, "cpu", placement=placement) as session:
        return time_steps(lambda: session.run(inputs)[losses].mean())
