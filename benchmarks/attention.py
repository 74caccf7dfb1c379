"""Causal attention with its gradient, and the memory that recomputation saves."""

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.measure import time_steps
from benchmarks.overheads import stored
from popxl import ops

HEADS, HEAD_SIZE = 9, 64
BLOCKS, ROWS, WIDTH = 8, 2048, 128


def operands(tokens):
    """Return the query, the key, the value and the gradient of the result."""
    return np.random.default_rng(0).standard_normal((4, 1, HEADS, tokens, HEAD_SIZE), np.float32)


def attention_program(tokens):
    def attend(q, k, v):
        mask = popxl.constant(np.triu(np.full((tokens, tokens), -1e4, np.float32), 1))
        return ops.softmax(q @ k.transpose((0, 1, 3, 2)) * HEAD_SIZE**-0.5 + mask, -1) @ v

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        *factors, grad = map(popxl.variable, operands(tokens))
        graph = ir.create_graph(attend, *factors)
        info = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, *factors)
        grads = ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))
        for t in (site.outputs[0], *grads):
            stored(t)
    return ir


def _checksum(arrays):
    return sum(abs(x[0, 0, -1]).sum() for x in arrays)


def in_popxl(tokens):
    with popxl.Session(attention_program(tokens)) as session:
        return time_steps(lambda: _checksum(session.run().values()))


def in_torch(tokens):
    import torch

    *factors, grad = (torch.tensor(x, requires_grad=True) for x in operands(tokens))

    def step():
        result = torch.nn.functional.scaled_dot_product_attention(*factors, is_causal=True)
        return _checksum([result.detach(), *torch.autograd.grad(result, factors, grad)])

    return time_steps(step)


def _temporaries(ir):
    return {"added_mb": popxl.Session(ir).report().temporary_bytes / 2**20}


def temporaries(tokens):
    return _temporaries(attention_program(tokens))


def score_tensor(tokens):
    return {"added_mb": HEADS * tokens**2 * 4 / 2**20}


class Block(addons.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = addons.layers.LayerNorm()
        self.up, self.down = addons.layers.Linear(4 * width), addons.layers.Linear(width)

    def build(self, x):
        return x + self.down(ops.gelu(self.up(self.norm(x))))


def blocks_program(recomputed, rows=ROWS, width=WIDTH):
    """Return a training step and its gradients. `recomputed` is "by hand", "graph" or None."""
    np.random.seed(0)  # The layers draw their weights from it.
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable(np.random.default_rng(0).standard_normal((rows, width), np.float32))
        factories, forward = Block(width).create_graph(x)
        backward = addons.autodiff(forward)
        if recomputed == "graph":
            backward = addons.recompute_graph(backward)
        calls = []
        for _ in range(BLOCKS):
            block = forward.bind(factories.init())
            calls.append((block, x, site := block.call_with_info(x)))
            x = site.outputs[0]
        grad, streams = x * (1 / x.nelms), []
        for block, x, site in reversed(calls):
            saving = block.call_with_info(x) if recomputed == "by hand" else site
            grad, *others = backward.call(grad, args=backward.grad_graph_info.inputs_dict(saving))
            streams += map(stored, others)
    return ir, streams


def block_temporaries(recomputed):
    return _temporaries(blocks_program(recomputed)[0])
