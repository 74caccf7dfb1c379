"""A step that convolves, with the chain as the images or the kernels."""

import math

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.operations.convolutions import result_lengths
from tests.random_programs.arithmetic.steps import blocks
from tests.random_programs.arithmetic.steps.collectives import perhaps_all_reduced


def convolution(draft, x):
    if x.dtype not in FLOATS:
        return None
    images, kernels, results, attrs = _geometry(draft)
    op, shapes, shape = "conv", [images, kernels], results
    if draft.chance(0.25):
        op, shapes, shape = "conv_transpose", [results, kernels], images
        attrs["output_padding"] = _unread(images, kernels, attrs)
    role = draft.rng.randrange(2)

    def convolve(x):
        operands = [
            draft.fitted(x, own) if i == role else draft.mostly_tame(own, x.dtype)
            for i, own in enumerate(shapes)
        ]
        return draft.emit(op, *operands, shape=shape, **attrs)

    x = draft.perhaps_fresh(x, shapes[role])
    grad = draft.chance(0.4) and blocks.gradient(draft, x, convolve)
    return draft.watch(grad or perhaps_all_reduced(draft, convolve(x)))


def _geometry(draft):
    """Return the shapes of the images, kernels and results, and the attributes."""
    rng = draft.rng
    # A CPU has methods of its own for kernels of 2**18 elements.
    is_large = draft.replicas <= 2 and draft.chance(0.05)
    is_depthwise = not is_large and draft.chance(0.15)
    while True:
        rank = 2 if is_large else rng.choice([1, 2, 2, 2, 3])
        groups = 1 if is_large else rng.choice([1, 1, 1, 2, 3, 8])
        inputs, outputs = rng.choices([176, 192] if is_large else [1, 1, 2, 3, 4, 8, 17, 64], k=2)
        if is_depthwise:
            groups, inputs, outputs = rng.choice([8, 17, 40, 70]), 1, 1
        kernel = (3, 3) if is_large else rng.choices([1, 2, 3, 3, 5], k=rank)
        lengths = rng.choices([3, 4, 7] if is_large else [1, 3, 4, 7, 8, 15, 32], k=rank)
        attrs = {
            "stride": tuple(rng.choices([1, 1, 2, 3], k=rank)),
            "padding": tuple(rng.choices([0, 0, 1, 1, 2, 3], k=2 * rank)),
            "dilation": tuple(rng.choices([1, 1, 1, 2, 3], k=rank)),
        }
        batch, steps = rng.choice([1, 2, 5]), result_lengths(lengths, kernel, **attrs)
        images, results = (batch, groups * inputs, *lengths), (batch, groups * outputs, *steps)
        kernels = (groups * outputs, inputs, *kernel)
        patches = math.prod((*images[:2], *kernel, *steps))
        sizes = [*map(math.prod, (images, kernels, results)), patches // 10]
        if min(steps) > 0 and (is_large or max(sizes) <= draft.limit):
            return images, kernels, results, attrs | {"groups": groups}


def _unread(images, kernels, attrs):
    """Return how much of each padded axis is left after the last window."""
    spans = result_lengths(
        images[2:], kernels[2:], 1, padding=attrs["padding"], dilation=attrs["dilation"]
    )
    return tuple((n - 1) % stride for n, stride in zip(spans, attrs["stride"], strict=True))
