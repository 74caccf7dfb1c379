"""The models' sizes, first weights and data, which every framework is given alike."""

import numpy as np

LEARNING_RATE = 0.01
ADAM = {"rate": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
WIDTH, HEADS, SEQUENCE, VOCABULARY = 256, 4, 128, 1024
# The output channels and the groups of each 3x3 convolution, and whether 2x2 pooling follows it.
CONVOLUTIONS = {
    "conv": [(32, 1, True), (64, 1, True)],
    "grouped": [(32, 1, True), (64, 4, False), (64, 64, True)],
}


def make(model, layers=4):
    """Return the weights by name, the inputs and the labels. Images and kernels are NCHW."""
    rng = np.random.default_rng(0)
    weights = {}

    def normal(*shape, scale=1.0):
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    def dense(name, rows, columns):
        weights[f"{name}.w"] = normal(rows, columns, scale=rows**-0.5)
        weights[f"{name}.b"] = np.zeros(columns, np.float32)

    def norm(name):
        weights[f"{name}.w"] = np.ones(WIDTH, np.float32)
        weights[f"{name}.b"] = np.zeros(WIDTH, np.float32)

    if model == "mlp":
        for i, shape in enumerate([(784, 512), (512, 512), (512, 10)]):
            dense(f"dense{i}", *shape)
        return weights, normal(256, 784), rng.integers(10, size=256, dtype=np.int32)

    if model == "transformer":
        weights["tokens"] = normal(VOCABULARY, WIDTH, scale=0.1)
        weights["positions"] = normal(SEQUENCE, WIDTH, scale=0.1)
        for i in range(layers):
            norm(f"{i}.norm1")
            dense(f"{i}.qkv", WIDTH, 3 * WIDTH)
            dense(f"{i}.out", WIDTH, WIDTH)
            norm(f"{i}.norm2")
            dense(f"{i}.up", WIDTH, 4 * WIDTH)
            dense(f"{i}.down", 4 * WIDTH, WIDTH)
        norm("norm")
        dense("head", WIDTH, VOCABULARY)
        tokens = rng.integers(VOCABULARY, size=(2, 4, SEQUENCE), dtype=np.int32)
        return weights, tokens[0], tokens[1].ravel()

    channels = 3
    for i, (outputs, groups, _) in enumerate(CONVOLUTIONS[model]):
        fan_in = 9 * channels // groups
        weights[f"conv{i}.w"] = normal(outputs, channels // groups, 3, 3, scale=fan_in**-0.5)
        weights[f"conv{i}.b"] = np.zeros(outputs, np.float32)
        channels = outputs
    dense("dense", channels * 8 * 8, 10)
    return weights, normal(32, 3, 32, 32), rng.integers(10, size=32, dtype=np.int32)


def causal_mask():
    return np.triu(np.full((SEQUENCE, SEQUENCE), -1e9, np.float32), 1)


def layers_in(weights):
    return sum(name.endswith("qkv.w") for name in weights)
