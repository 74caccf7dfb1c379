"""Two models at their real widths: transformer layers in any float type, and ResNet-18.

Each is written once, over a few functions that PopXL and PyTorch both supply.
"""

import types

import ml_dtypes
import numpy as np

import popxl
from benchmarks.measure import time_steps
from benchmarks.workloads import LEARNING_RATE
from popxl import ops

WIDTH, HEADS, SEQUENCE, TOKENS, LAYERS = 768, 12, 64, 256, 2
IMAGES, CLASSES = 4, 1000
# The channels of each residual block, and its stride.
BLOCKS = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]


def transformer(f, x, weight):
    def dense(x, columns):
        return f.dense(x, weight(x.shape[1], columns), weight(columns, fill=0))

    def norm(x):
        return f.layer_norm(x, weight(WIDTH, fill=1), weight(WIDTH, fill=0))

    def heads(x):
        return f.permute(x.reshape((-1, SEQUENCE, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))

    for _ in range(LAYERS):
        normal = norm(x)
        mixed = f.attention(*(heads(dense(normal, WIDTH)) for _ in "qkv"))
        x = x + dense(f.permute(mixed, (0, 2, 1, 3)).reshape(x.shape), WIDTH)
        x = x + dense(f.gelu(dense(norm(x), 4 * WIDTH)), WIDTH)
    return x


def resnet(f, x, weight):
    def conv(x, channels, size, stride):
        x = f.conv(x, weight(channels, x.shape[1], size, size), stride, size // 2)
        return f.batch_norm(x, weight(channels, fill=1), weight(channels, fill=0))

    x = f.max_pool(f.relu(conv(x, 64, 7, 2)))
    for channels, stride in BLOCKS:
        y = conv(f.relu(conv(x, channels, 3, stride)), channels, 3, 1)
        x = f.relu(y + (x if stride == 1 else conv(x, channels, 1, stride)))
    return f.dense(f.mean(x, (2, 3)), weight(512, CLASSES), weight(CLASSES, fill=0))


MODELS = {"transformer": (transformer, (TOKENS, WIDTH)), "resnet": (resnet, (IMAGES, 3, 224, 224))}


def _normal(rng, shape, fill=None):
    if fill is not None:
        return np.full(shape, fill, np.float32)
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)


def _popxl_functions(train):
    def attention(q, k, v):
        mask = popxl.constant(np.triu(np.full((SEQUENCE, SEQUENCE), -1e4), 1), q.dtype)
        return ops.softmax(q @ k.transpose((0, 1, 3, 2)) * q.shape[-1] ** -0.5 + mask, -1) @ v

    def batch_norm(x, scale, shift):
        make = popxl.constant if train else popxl.variable
        statistics = [make(np.full(scale.shape, value, np.float32)) for value in (0, 1)]
        if not train:
            return ops.batch_norm_inference(x, scale, shift, *statistics)
        return ops.batch_norm_training(x, scale, shift, *statistics)[0]

    return types.SimpleNamespace(
        attention=attention,
        batch_norm=batch_norm,
        conv=lambda x, w, stride, padding: ops.conv(x, w, (stride,) * 2, (padding,) * 4),
        dense=lambda x, w, b: x @ w + b,
        gelu=ops.gelu,
        layer_norm=ops.layer_norm,
        max_pool=lambda x: ops.max_pool(x, (3, 3), (2, 2), (1, 1, 1, 1)),
        mean=ops.mean,
        permute=ops.transpose,
        relu=ops.relu,
    )


def build(model, dtype="float32", train=False):
    """Return the Ir, its inputs, and the stream of the mean square of the model's outputs."""
    (function, shape), rng = MODELS[model], np.random.default_rng(0)
    data = rng.standard_normal(shape, np.float32).astype(getattr(ml_dtypes, dtype, dtype))
    ir, weights = popxl.Ir(), []

    def weight(*shape, fill=None):
        with ir.main_graph:
            weights.append(popxl.variable(_normal(rng, shape, fill).astype(data.dtype)))
        return popxl.graph_input(shape, weights[-1].dtype) if train else weights[-1]

    def loss(x):
        y = ops.cast(function(_popxl_functions(train), x, weight), popxl.float32)
        return ops.mean(y * y)

    with ir.main_graph, popxl.in_sequence():
        inputs = popxl.h2d_stream(shape, getattr(popxl, dtype))
        x, losses = ops.host_load(inputs), popxl.d2h_stream((), popxl.float32)
        if not train:
            ops.host_store(losses, loss(x))
            return ir, {inputs: data}, losses
        graph = ir.create_graph(loss, x)
        gradient = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, x, *weights)
        grads = ops.call(gradient.graph, 1.0, inputs_dict=gradient.inputs_dict(site))
        for variable, grad in zip(weights, grads, strict=True):
            ops.scaled_add_(variable, grad, b=-LEARNING_RATE)
        ops.host_store(losses, site.outputs[0])
    return ir, {inputs: data}, losses


def in_popxl(device="cpu", **arguments):
    ir, inputs, losses = build(**arguments)
    with popxl.Session(ir, device) as session:
        return time_steps(lambda: session.run(inputs)[losses]) | {"tolerance": 0.02}


def _torch_functions(train):
    import torch
    from torch.nn import functional

    def batch_norm(x, scale, shift):
        statistics = (None, None) if train else (torch.zeros_like(scale), torch.ones_like(scale))
        return functional.batch_norm(x, *statistics, scale, shift, training=train)

    return types.SimpleNamespace(
        attention=lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        batch_norm=batch_norm,
        conv=lambda x, w, stride, padding: functional.conv2d(x, w, None, stride, padding),
        dense=lambda x, w, b: torch.addmm(b, x, w),
        gelu=lambda x: functional.gelu(x, approximate="tanh"),
        layer_norm=lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        max_pool=lambda x: functional.max_pool2d(x, 3, 2, 1),
        mean=torch.mean,
        permute=torch.permute,
        relu=torch.relu_,
    )


def torch_step(model, dtype="float32", train=False):
    import torch

    (function, shape), rng = MODELS[model], np.random.default_rng(0)
    x = torch.from_numpy(rng.standard_normal(shape, np.float32)).to(getattr(torch, dtype))
    f, weights = _torch_functions(train), []

    def new_weight(*shape, fill=None):
        weights.append(torch.from_numpy(_normal(rng, shape, fill)).to(x.dtype))
        return weights[-1]

    function(f, x, new_weight)
    optimizer = torch.optim.SGD([w.requires_grad_(train) for w in weights], LEARNING_RATE)

    def step():
        in_order = iter(weights)
        loss = function(f, x, lambda *shape, fill=None: next(in_order)).float().square().mean()
        if train:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def in_torch(**arguments):
    return time_steps(torch_step(**arguments)) | {"tolerance": 0.02}
