"""Convolutions, as sums over a table of the pixels that each entry of the kernel meets.

A convolution and its two gradients are three contractions of images, kernels and results. A
transposed convolution uses the same three in other roles.
"""

import math

import numpy as np

from popxl import ops
from tests.random_programs.arithmetic import bounds as b
from tests.random_programs.arithmetic.operations.row import arithmetic


def result_lengths(lengths, kernel, stride, padding, dilation):
    padded = np.add(lengths, np.reshape(padding, (2, -1)).sum(0))
    return tuple(((padded - np.subtract(kernel, 1) * dilation - 1) // stride + 1).tolist())


class _Convolution:
    """The contractions for images and kernels of these shapes, whose first axis is the replicas."""

    def __init__(self, images, kernels, *, stride, padding, dilation, groups):
        lengths, kernel = images[3:], kernels[3:]
        steps = result_lengths(lengths, kernel, stride, padding, dilation)
        self.images, self.kernels, self.groups = images, kernels, groups
        self.results = (*images[:2], kernels[1], *steps)
        # The pixels are numbered from 1, and 0 stands for padding.
        numbers = np.arange(1, math.prod(lengths) + 1).reshape(lengths)
        numbers = np.pad(numbers, np.reshape(padding, (2, -1)).T)
        starts = np.indices(steps).reshape(len(steps), -1).T * stride
        self.met = np.array(
            [numbers[*(starts + np.multiply(entry, dilation)).T] for entry in np.ndindex(kernel)]
        )

    def forward(self, images, kernels):
        def contract(x, w):
            return (self._matrices(w) @ self._patches(x)).reshape(self.results)

        return _contracted(contract, images, kernels, math.prod(self.kernels[2:]))

    def to_images(self, results, kernels):
        def contract(y, w):
            patches = self._matrices(w).swapaxes(-1, -2) @ self._by_group(y)
            patches = patches.reshape(*self.images[:3], *self.met.shape)
            pixels = np.zeros((*self.images[:3], math.prod(self.images[3:]) + 1))
            for entry, numbers in enumerate(self.met):
                pixels[..., numbers] += patches[..., entry, :]
            return pixels[..., 1:].reshape(self.images)

        return _contracted(contract, results, kernels, self.kernels[1] * len(self.met))

    def to_kernels(self, images, results):
        def contract(x, y):
            terms = self._by_group(y) @ self._patches(x).swapaxes(-1, -2)
            return terms.sum(1).reshape(self.kernels)

        return _contracted(contract, images, results, self.images[1] * self.met.shape[1])

    def results_from_padding(self, entries):
        """Return the results for which one of these entries of the kernels meets the padding."""
        counts = self._matrices(entries * 1.0) @ self._padding()
        return counts.reshape(self.results) > 0

    def kernels_from_padding(self, places):
        """Return the entries of the kernels that meet the padding for one of these results."""
        counts = self._by_group(places * 1.0) @ self._padding().swapaxes(-1, -2)
        return counts.sum(1).reshape(self.kernels) > 0

    def _padding(self):
        return 1 - self._patches(np.ones(self.images))

    def _patches(self, x):
        pixels = np.pad(x.reshape(*x.shape[:3], -1), [(0, 0)] * 3 + [(1, 0)])
        return self._by_group(pixels[..., self.met])

    def _by_group(self, y):
        return y.reshape(*y.shape[:2], self.groups, -1, self.met.shape[1])

    def _matrices(self, w):
        return w.reshape(len(w), 1, self.groups, w.shape[1] // self.groups, -1)


def _contracted(contract, x, y, depth):
    def reached(of_x, of_y):
        if not of_x.any() and not of_y.any():
            return np.array(False)
        return contract(of_x * 1.0, np.ones(y.shape)) + contract(np.ones(x.shape), of_y * 1.0) > 0

    return b.sums_of_products(contract, x, y, depth, reached)


# The zeros of padding, and those that a stride leaves in an adjoint, may be multiplied or skipped.
# So where one meets a factor that is not finite, the sum may be NaN.


def _with_gaps(result, factor):
    """Let `result` be NaN on the replicas where `factor`, which meets them, is not finite."""
    flags = b.may_not_be_finite(factor).reshape(len(result.nan), -1).any(1)
    return result._replace(nan=result.nan | flags.reshape(-1, *[1] * (result.nan.ndim - 1)))


def _conv(x, w, **attrs):
    convolution = _Convolution(x.shape, w.shape, **attrs)
    y = convolution.forward(x, w)
    return y._replace(nan=y.nan | convolution.results_from_padding(b.may_not_be_finite(w)))


def _conv_gradients(g, y, x, w, **attrs):
    convolution = _Convolution(x.shape, w.shape, **attrs)
    grad = convolution.to_kernels(x, g)
    grad = grad._replace(nan=grad.nan | convolution.kernels_from_padding(b.may_not_be_finite(g)))
    return [_with_gaps(convolution.to_images(g, w), w), grad]


def _adjoint(x, w, *, output_padding, **attrs):
    spans = np.subtract(w.shape[3:], 1) * attrs["dilation"] + 1
    cropped = np.reshape(attrs["padding"], (2, -1)).sum(0)
    lengths = np.subtract(x.shape[3:], 1) * attrs["stride"] + spans + output_padding - cropped
    images = (*x.shape[:2], w.shape[2] * attrs["groups"], *lengths.tolist())
    return _Convolution(images, w.shape, **attrs)


def _conv_transpose_gradients(g, y, x, w, **attrs):
    convolution = _adjoint(x, w, **attrs)
    grad = _with_gaps(convolution.to_kernels(g, x), g)
    grad = grad._replace(nan=grad.nan | convolution.kernels_from_padding(b.may_not_be_finite(x)))
    return [_with_gaps(convolution.forward(g, w), w), grad]


CONVOLUTIONS = {
    "conv": arithmetic(ops.conv, _conv, _conv_gradients),
    "conv_transpose": arithmetic(
        ops.conv_transpose,
        lambda x, w, **attrs: _with_gaps(_adjoint(x, w, **attrs).to_images(x, w), w),
        _conv_transpose_gradients,
    ),
}
