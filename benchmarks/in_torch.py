"""The training steps in PyTorch, eager or compiled."""

import functools

import numpy as np
import torch
from torch.nn import functional

from benchmarks import workloads
from benchmarks.measure import time_steps
from benchmarks.workloads import ADAM, HEADS, SEQUENCE, WIDTH


def dense(x, p, name):
    return torch.addmm(p[f"{name}.b"], x, p[f"{name}.w"])


def mlp(x, p):
    return dense(dense(dense(x, p, "dense0").relu(), p, "dense1").relu(), p, "dense2")


def conv_net(x, p, model):
    for i, (_, groups, pools) in enumerate(workloads.CONVOLUTIONS[model]):
        x = functional.conv2d(x, p[f"conv{i}.w"], p[f"conv{i}.b"], padding=1, groups=groups).relu()
        if pools:
            x = functional.max_pool2d(x, 2)
    return dense(x.flatten(1), p, "dense")


def transformer(tokens, p):
    def norm(x, name):
        return functional.layer_norm(x, (WIDTH,), p[f"{name}.w"], p[f"{name}.b"])

    def heads(x):
        return x.reshape(-1, SEQUENCE, HEADS, WIDTH // HEADS).transpose(1, 2)

    x = (functional.embedding(tokens, p["tokens"]) + p["positions"]).reshape(-1, WIDTH)
    for i in range(workloads.layers_in(p)):
        q, k, v = map(heads, dense(norm(x, f"{i}.norm1"), p, f"{i}.qkv").chunk(3, dim=1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(mixed.transpose(1, 2).reshape(x.shape), p, f"{i}.out")
        hidden = functional.gelu(dense(norm(x, f"{i}.norm2"), p, f"{i}.up"), approximate="tanh")
        x = x + dense(hidden, p, f"{i}.down")
    return dense(norm(x, "norm"), p, "head")


MODELS = {"mlp": mlp, "transformer": transformer} | {
    name: functools.partial(conv_net, model=name) for name in workloads.CONVOLUTIONS
}


def train(model, loop=1, compiled=False):
    first_weights, x, labels = workloads.make(model)
    p = {name: torch.tensor(w, requires_grad=True) for name, w in first_weights.items()}
    if model == "transformer":
        betas = (ADAM["beta1"], ADAM["beta2"])
        optimizer = torch.optim.Adam(p.values(), ADAM["rate"], betas, ADAM["epsilon"])
    else:
        optimizer = torch.optim.SGD(p.values(), workloads.LEARNING_RATE)

    def loss(x, labels):
        return functional.cross_entropy(MODELS[model](x, p), labels)

    if compiled:
        loss = torch.compile(loss)

    def step():
        optimizer.zero_grad()
        value = loss(torch.from_numpy(x), torch.from_numpy(labels).long())
        value.backward()
        optimizer.step()
        return value.item()

    return time_steps(lambda: np.mean([step() for _ in range(loop)]))
