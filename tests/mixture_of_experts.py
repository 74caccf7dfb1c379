"""A mixture of experts with an expert on each member of a group, and the same in PyTorch.

Each token goes to its best expert, which takes at most `CAPACITY` from each replica. The result is
mixed with that of the neighbour in a ring, and each member then has the loss of its own piece of
the group's sum.
"""

import numpy as np
import torch

import popxl
from popxl import ops
from popxl.ops import collectives
from tests.programs import load, store

TOKENS, WIDTH, HIDDEN, CAPACITY = 24, 16, 32, 7


def loss_of(x, router, up, down, group):
    experts = group.group_size
    gates = ops.softmax(x @ router, -1)
    best = ops.argmax(gates, 1)
    is_sent = ops.equal(best[:, None], ops.arange(experts)).astype(x.dtype)
    slots = (ops.tril(ops.ones((TOKENS, TOKENS))) @ is_sent * is_sent).sum(1) - 1
    in_slot = ops.equal(slots[:, None], ops.arange(CAPACITY, dtype=x.dtype)).astype(x.dtype)
    routes = (is_sent[:, :, None] * in_slot[:, None]).reshape(TOKENS, -1)

    sent = (routes.mT @ x).reshape(experts, CAPACITY, WIDTH)
    served = ops.silu(collectives.all_to_all(sent, 0, 1, group) @ up) @ down
    returned = collectives.all_to_all(served, 1, 0, group).reshape(-1, WIDTH)
    y = routes @ returned * gates[ops.arange(TOKENS), best][:, None]

    y = y * collectives.permute(y, [(i, (i + 1) % experts) for i in range(experts)], group) + y
    return (collectives.replicated_reduce_scatter(y, "mean", group) ** 2).sum()


def loss_of_a_group(xs, router, ups, downs):
    """Return the sum of the members' losses. It routes token by token, with no collective."""
    ys = []
    for x in xs:
        gates, taken, rows = torch.softmax(x @ router, -1), [0] * len(xs), []
        for token, gate in zip(x, gates, strict=True):
            e = int(gate.argmax())
            taken[e] += 1
            served = torch.nn.functional.silu(token @ ups[e]) @ downs[e]
            rows.append(served * gate[e] * (taken[e] <= CAPACITY))
        ys.append(torch.stack(rows))
    ys = torch.stack(ys)
    return ((ys * ys.roll(1, 0) + ys).mean(0) ** 2).sum()


def check_against_torch(ir, group, placement, own=slice(None)):
    """Compare the loss and every gradient. `own` is the replicas of this process."""
    rng, experts, assignment = np.random.default_rng(0), group.group_size, group.assignment
    shapes = (len(assignment), TOKENS, WIDTH), (WIDTH, experts), (experts, WIDTH, HIDDEN)
    data = [rng.normal(size=s).astype("f") / 2 for s in (*shapes, (experts, HIDDEN, WIDTH))]
    with ir.main_graph:
        stream, x = load(data[0][0])
        by_expert = [popxl.variable(w, replica_grouping=group.transpose()) for w in data[2:]]
        arguments = x, popxl.variable(data[1]), *by_expert
        forward = ir.create_graph(loss_of, *arguments, group)
        backward = popxl.transforms.autodiff(forward)
        site = ops.call_with_info(forward, *arguments)
        grads = ops.call(backward.graph, ops.ones(()), inputs_dict=backward.inputs_dict(site))
        totals = [collectives.replicated_all_reduce(t) for t in (site.outputs[0], grads[1])]
        totals += [collectives.replicated_all_reduce(g, group=group.transpose()) for g in grads[2:]]
        streams = [store(t) for t in (grads[0], *totals)]
    with popxl.Session(ir, placement=placement) as session:
        outputs = session.run({stream: data[0][own]})

    xs, *weights = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in data)
    members = [np.flatnonzero(np.equal(assignment, k)) for k in range(group.num_groups)]
    loss = sum(loss_of_a_group(xs[replicas], *weights) for replicas in members)
    loss.backward()
    router, ups, downs = (w.grad.numpy() for w in weights)
    ranks = group.transpose().assignment
    everywhere = [np.stack([a] * len(ranks)) for a in (loss.item(), router)]
    expected = xs.grad.numpy(), *everywhere, ups[ranks], downs[ranks]
    for output, wanted in zip(streams, expected, strict=True):
        np.testing.assert_allclose(outputs[output], wanted[own], atol=1e-5 * abs(wanted).max())
