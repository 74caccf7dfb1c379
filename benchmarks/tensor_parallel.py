"""Residual MLP blocks, trained with data and tensor parallelism on one device."""

import numpy as np

import popxl
from benchmarks.measure import time_steps
from benchmarks.workloads import LEARNING_RATE
from popxl import ops
from popxl.ops.collectives import replicated_all_reduce

BLOCKS, BATCH, WIDTH, HIDDEN = 4, 256, 512, 2048


def build(data, tensor, dtype):
    ir = popxl.Ir(data * tensor)
    within = ir.replica_grouping(stride=1, group_size=tensor)
    across = within.transpose()
    random = np.random.default_rng(0)

    def sharded(shape, axis):
        whole = random.normal(0, 0.02, shape).astype(dtype)
        shards = np.stack(np.split(whole, tensor, axis)) if tensor > 1 else whole
        return popxl.variable(shards, replica_grouping=across)

    def total(t, how="add", group=within):
        return replicated_all_reduce(t, how, group) if group.group_size > 1 else t

    with ir.main_graph, popxl.in_sequence():
        blocks = [(sharded((WIDTH, HIDDEN), 1), sharded((HIDDEN, WIDTH), 0)) for _ in range(BLOCKS)]
        stream = popxl.h2d_stream((BATCH // data, WIDTH), blocks[0][0].dtype)
        x, sites = ops.host_load(stream), []
        forward = ir.create_graph(lambda x, up, down: ops.relu(x @ up) @ down, x, *blocks[0])
        backward = popxl.transforms.autodiff(forward)
        for weights in blocks:
            sites.append(ops.call_with_info(forward, x, *weights))
            x = x + total(sites[-1].outputs[0])
        losses = popxl.d2h_stream((), popxl.float32)
        ops.host_store(losses, ops.mean(ops.cast(x * x, popxl.float32)))
        grad = x * (data / BATCH)
        for weights, site in reversed(list(zip(blocks, sites, strict=True))):
            dx, *grads = ops.call(backward.graph, grad, inputs_dict=backward.inputs_dict(site))
            grad = grad + total(dx)
            for weight, own in zip(weights, grads, strict=True):
                ops.scaled_add_(weight, total(own, "mean", across), b=-LEARNING_RATE)

    rows = random.normal(size=(data, BATCH // data, WIDTH)).astype(dtype).repeat(tensor, 0)
    return ir, {stream: rows if data * tensor > 1 else rows[0]}, losses


def train(data, tensor, dtype="float32"):
    ir, inputs, losses = build(data, tensor, np.dtype(dtype))
    with popxl.Session(ir, "cpu", placement="folded") as session:
        measured = time_steps(lambda: session.run(inputs)[losses].mean())
        return measured | {"variables_mb": session.report().variable_bytes / 2**20}
