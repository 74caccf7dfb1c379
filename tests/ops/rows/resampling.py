import itertools
import math

import numpy as np

from popxl import ops
from tests.ops.table import BFLOAT16, Case, Row, distinct, sample

ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: math.floor(x + 0.5),
    "floor": math.floor,
    "ceil": math.ceil,
}


def coordinate(i, length, scale, transformation):
    if transformation == "asymmetric":
        return i / scale
    if transformation == "align_corners":
        return i * (length - 1) / (length * scale - 1) if length * scale != 1 else 0
    is_pinned = transformation == "pytorch_half_pixel" and length * scale <= 1
    return 0 if is_pinned else (i + 0.5) / scale - 0.5


def weight(distance, mode, a=-0.75):
    if mode == "linear":
        return max(1 - distance, 0)
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * distance**3 - 5 * a * distance**2 + 8 * a * distance - 4 * a


def interpolate(
    t, scales, mode="nearest", rounding="round_prefer_floor", transformation="half_pixel"
):
    for axis, (length, scale) in enumerate(zip(t.shape, scales, strict=True)):
        matrix = np.zeros((int(length * scale), length), t.dtype)
        for i, row in enumerate(matrix):
            x = coordinate(i, length, scale, transformation)
            taps = {ROUNDINGS[rounding](x): 1}
            if mode != "nearest":
                taps = {math.floor(x) + k: weight(abs(x % 1 - k), mode) for k in (-1, 0, 1, 2)}
            for tap, share in taps.items():
                row[min(max(tap, 0), length - 1)] += share
        t = np.moveaxis(np.tensordot(matrix, t, (1, axis)), 0, axis)
    return t


def bilinear(image, y, x):
    _, height, width = image.shape
    if y > height or x > width:
        return 0
    rows = np.maximum(1 - abs(np.arange(height) - min(max(y, 0), height - 1)), 0)
    columns = np.maximum(1 - abs(np.arange(width) - min(max(x, 0), width - 1)), 0)
    return image @ columns @ rows


def roi_align(t, rois, batch_index, bins, scale, samples):
    result = np.zeros((len(rois), t.shape[1], *bins))
    for box, (x1, y1, x2, y2) in enumerate(rois * scale):
        for i, j in itertools.product(range(bins[0] * samples), range(bins[1] * samples)):
            y = y1 + (i + 0.5) * max(y2 - y1, 1) / (bins[0] * samples)
            x = x1 + (j + 0.5) * max(x2 - x1, 1) / (bins[1] * samples)
            result[box, :, i // samples, j // samples] += bilinear(t[batch_index[box]], y, x)
    return result / samples**2


# Inside, thinner than a pixel, far past the start, past the end, and of an image that is not there.
BOXES = np.array([[1, 0, 6, 5], [3, 3, 3, 2], [-9, -7, 2, 2], [4, 3, 13, 11], [0, 0, 4, 4]])
IMAGES = np.array([1, 0, 0, 1, 1], np.int32)

ROWS = [
    Row(
        ops.interpolate,
        interpolate,
        [
            Case(sample((1, 2, 2, 3)), (1, 1, 2, 3)),
            *[
                Case(distinct((4, 3), np.int32), (0.5, 2), "nearest", rounding, transformation)
                for rounding in ROUNDINGS
                for transformation in ("half_pixel", "asymmetric")
            ],
            Case(sample((5, 3)), (0.75, 1.5), "nearest", "floor", "align_corners"),
            Case(sample((2, 3, 5), np.float16), (1, 1.5, 0.5), "linear"),
            Case(sample((4, 3), BFLOAT16), (0.25, 2.5), "linear", "floor", "align_corners"),
            Case(sample((4, 4), np.float64), (0.25, 2), "cubic", "floor", "pytorch_half_pixel"),
            Case(sample((5,)), (1.75,), "cubic", "floor", "asymmetric"),
        ],
    ),
    Row(
        ops.roi_align,
        roi_align,
        [
            Case(sample((2, 1, 3, 4)), BOXES.astype(np.float32), IMAGES, (2, 3), 0.5, 2),
            Case(sample((2, 2, 3, 2), np.float16), BOXES.astype(np.float16), IMAGES, (1, 2), 1, 1),
        ],
        wrt=[0],
        saves=[1, 2],
    ),
]
