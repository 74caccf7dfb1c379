"""`ops.scan` against `lax.scan`, with the same source for both."""

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from benchmarks.measure import time_steps
from benchmarks.overheads import stored
from popxl import ops

# The steps, the rows and the width.
SIZES = {"gru": (256, 32, 256), "average": (10_000, 1, 64)}


def gru(w, h, x, sigmoid, tanh):
    keep, reset = sigmoid(x @ w[0] + h @ w[1]), sigmoid(x @ w[2] + h @ w[3])
    return keep * h + (1 - keep) * tanh(x @ w[4] + (reset * h) @ w[5])


def average(w, h, x, sigmoid, tanh):
    return w[0] * h + tanh(x)


def problem(cell):
    """Return the weights, the first state and the sequence."""
    steps, rows, width = SIZES[cell]
    rng = np.random.default_rng(0)
    weights = rng.normal(0, width**-0.5, (6, width, width) if cell == "gru" else (1, width))
    arrays = weights, np.zeros((rows, width)), rng.normal(size=(steps, rows, width))
    weights, first, sequence = map(np.float32, arrays)
    return list(weights), first, sequence


def loss_function(cell, scan, mean, *activations):
    def loss(weights, first, sequence):
        def step(h, x):
            h = globals()[cell](weights, h, x, *activations)
            return h, h

        states = scan(step, first, sequence)[1]
        return mean(states * states)

    return loss


def in_popxl(cell, with_gradient):
    loss = loss_function(cell, ops.scan, ops.mean, ops.sigmoid, ops.tanh)
    ir = popxl.Ir()
    with ir.main_graph:
        arguments = jax.tree.map(popxl.variable, problem(cell))
        if with_gradient:
            value, grads = popxl.value_and_grad(loss)(*arguments)
            output = stored(sum(map(ops.sumsquare, grads), value))
        else:
            output = stored(loss(*arguments))
    with popxl.Session(ir) as session:
        return time_steps(lambda: session.run()[output])


def in_jax(cell, with_gradient):
    loss = loss_function(cell, jax.lax.scan, jnp.mean, jax.nn.sigmoid, jnp.tanh)

    def value_and_squares(*arguments):
        value, grads = jax.value_and_grad(loss)(*arguments)
        return sum((jnp.sum(grad * grad) for grad in grads), value)

    jitted = jax.jit(value_and_squares if with_gradient else loss)
    arguments = jax.device_put(problem(cell))
    return time_steps(lambda: np.asarray(jitted(*arguments)))
