"""Models at their real widths, in any float type: transformer layers, BERT-base and conv nets.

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
STAGES = [(64, 3), (128, 4), (256, 6), (512, 3)]  # Of ResNet-50: channels, and blocks.
# Of MobileNetV2: channels, blocks, and the first one's stride.
INVERTED = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]


class _Layers:
    """Layers that draw their weights as they are called."""

    def __init__(self, f, weight):
        self.f, self.weight = f, weight

    def dense(self, x, columns):
        return self.f.dense(x, self.weight(x.shape[1], columns), self.weight(columns, fill=0))

    def norm(self, x):
        return self.f.layer_norm(x, self.weight(WIDTH, fill=1), self.weight(WIDTH, fill=0))

    def attention(self, x, tokens, is_causal):
        def heads(x):
            return self.f.permute(x.reshape((-1, tokens, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))

        mixed = self.f.attention(*(heads(self.dense(x, WIDTH)) for _ in "qkv"), is_causal)
        return self.dense(self.f.permute(mixed, (0, 2, 1, 3)).reshape(x.shape), WIDTH)

    def mlp(self, x):
        return self.dense(self.f.gelu(self.dense(x, 4 * WIDTH)), WIDTH)

    def conv(self, x, channels, size, stride=1, groups=1):
        kernel = self.weight(channels, x.shape[1] // groups, size, size)
        x = self.f.conv(x, kernel, stride, size // 2, groups)
        return self.f.batch_norm(x, self.weight(channels, fill=1), self.weight(channels, fill=0))


def transformer(f, x, weight):
    layers = _Layers(f, weight)
    for _ in range(LAYERS):
        x = x + layers.attention(layers.norm(x), SEQUENCE, is_causal=True)
        x = x + layers.mlp(layers.norm(x))
    return x


def bert(f, x, weight):
    """BERT-base's encoder, with a head so that the result is not just normalised."""
    layers, x = _Layers(f, weight), x.reshape((-1, WIDTH))
    for _ in range(12):
        x = layers.norm(x + layers.attention(x, 128, is_causal=False))
        x = layers.norm(x + layers.mlp(x))
    return layers.dense(x, 2)


def resnet(f, x, weight):
    layers = _Layers(f, weight)
    x = f.max_pool(f.relu(layers.conv(x, 64, 7, 2)))
    for channels, stride in BLOCKS:
        y = layers.conv(f.relu(layers.conv(x, channels, 3, stride)), channels, 3)
        x = f.relu(y + (x if stride == 1 else layers.conv(x, channels, 1, stride)))
    return layers.dense(f.mean(x, (2, 3)), CLASSES)


def resnet50(f, x, weight):
    layers = _Layers(f, weight)
    x = f.max_pool(f.relu(layers.conv(x, 64, 7, 2)))
    for channels, blocks in STAGES:
        for block in range(blocks):
            stride = 2 if channels > 64 and not block else 1
            y = f.relu(layers.conv(f.relu(layers.conv(x, channels, 1)), channels, 3, stride))
            y = layers.conv(y, 4 * channels, 1)
            x = f.relu(y + (x if block else layers.conv(x, 4 * channels, 1, stride)))
    return layers.dense(f.mean(x, (2, 3)), CLASSES)


def mobilenet(f, x, weight):
    layers = _Layers(f, weight)

    def separable(x, channels, stride):
        return layers.conv(f.relu6(layers.conv(x, x.shape[1], 3, stride, x.shape[1])), channels, 1)

    x = separable(f.relu6(layers.conv(x, 32, 3, 2)), 16, 1)
    for channels, blocks, stride in INVERTED:
        for block in range(blocks):
            wide = f.relu6(layers.conv(x, 6 * x.shape[1], 1))
            x = x + separable(wide, channels, 1) if block else separable(wide, channels, stride)
    return layers.dense(f.mean(f.relu6(layers.conv(x, 1280, 1)), (2, 3)), CLASSES)


# Each model, its default batch, and the shape of a sample.
MODELS = {
    "transformer": (transformer, TOKENS, (WIDTH,)),
    "bert": (bert, 1, (128, WIDTH)),
    "resnet": (resnet, IMAGES, (3, 224, 224)),
    "resnet50": (resnet50, 1, (3, 224, 224)),
    "mobilenet": (mobilenet, 1, (3, 224, 224)),
}


def _chosen(model, batch):
    function, default, sample = MODELS[model]
    return function, (batch or default, *sample)


def _normal(rng, shape, fill=None):
    if fill is not None:
        return np.full(shape, fill, np.float32)
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)


def _popxl_functions(train):
    def attention(q, k, v, is_causal):
        scores = q @ k.transpose((0, 1, 3, 2)) * q.shape[-1] ** -0.5
        if is_causal:
            scores = scores + popxl.constant(np.triu(np.full(scores.shape[2:], -1e4), 1), q.dtype)
        return ops.softmax(scores, -1) @ v

    def batch_norm(x, scale, shift):
        make = popxl.constant if train else popxl.variable
        statistics = [make(np.full(scale.shape, value, np.float32)) for value in (0, 1)]
        if not train:
            return ops.batch_norm_inference(x, scale, shift, *statistics)
        return ops.batch_norm_training(x, scale, shift, *statistics)[0]

    return types.SimpleNamespace(
        attention=attention,
        batch_norm=batch_norm,
        conv=lambda x, w, stride, padding, groups: ops.conv(
            x, w, (stride,) * 2, (padding,) * 4, groups=groups
        ),
        dense=lambda x, w, b: x @ w + b,
        gelu=ops.gelu,
        layer_norm=ops.layer_norm,
        max_pool=lambda x: ops.max_pool(x, (3, 3), (2, 2), (1, 1, 1, 1)),
        mean=ops.mean,
        permute=ops.transpose,
        relu=ops.relu,
        relu6=lambda x: ops.clip(x, 0, 6),
    )


def build(model, dtype="float32", train=False, batch=None):
    """Return the Ir, its inputs, and the stream of the mean square of the model's outputs."""
    (function, shape), rng = _chosen(model, batch), np.random.default_rng(0)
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
        attention=lambda q, k, v, is_causal: functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal
        ),
        batch_norm=batch_norm,
        conv=lambda x, w, stride, padding, groups: functional.conv2d(
            x, w, None, stride, padding, groups=groups
        ),
        dense=lambda x, w, b: torch.addmm(b, x, w),
        gelu=lambda x: functional.gelu(x, approximate="tanh"),
        layer_norm=lambda x, w, b: functional.layer_norm(x, [WIDTH], w, b),
        max_pool=lambda x: functional.max_pool2d(x, 3, 2, 1),
        mean=torch.mean,
        permute=torch.permute,
        relu=torch.relu_,
        relu6=lambda x: functional.relu6(x, inplace=True),
    )


def torch_model(model, dtype="float32", train=False, batch=None):
    """Return the function from an input to the mean square, an input, and the weights."""
    import torch

    (function, shape), rng = _chosen(model, batch), np.random.default_rng(0)
    x = torch.from_numpy(rng.standard_normal(shape, np.float32)).to(getattr(torch, dtype))
    f, weights = _torch_functions(train), []

    def new_weight(*shape, fill=None):
        weights.append(torch.from_numpy(_normal(rng, shape, fill)).to(x.dtype))
        return weights[-1]

    def loss(x):
        in_order = iter(weights)
        return function(f, x, lambda *shape, fill=None: next(in_order)).float().square().mean()

    function(f, x, new_weight)
    return loss, x, weights


def torch_step(model, dtype="float32", train=False, batch=None):
    import torch

    loss_of, x, weights = torch_model(model, dtype, train, batch)
    optimizer = torch.optim.SGD([w.requires_grad_(train) for w in weights], LEARNING_RATE)

    def step():
        loss = loss_of(x)
        if train:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def in_torch(**arguments):
    return time_steps(torch_step(**arguments)) | {"tolerance": 0.02}
