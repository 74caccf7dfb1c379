import numpy as np

from popxl.ops import var_updates
from tests.ops.table import BFLOAT16, FLOAT8S, Alias, Case, Gradient, Row, sample


def writer(op, reference, cases):
    return Row(op, reference, cases, gradient=Gradient.REFUSED, alias=Alias.WRITES)


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def update_cases(factor=0.75):
    return [
        Case(sample((2, 3)), sample((2, 3)), factor),
        Case(sample((3,), np.float16), sample((3,)), scalar(factor)),
        Case(sample((3,)), sample((3,), np.float16), scalar([factor], np.float16)),
        Case(sample((3,), BFLOAT16), sample((3,), np.int32), factor),
        Case(sample((), np.float64), sample((), np.float64), 0.1 if factor < 1 else factor),
    ]


def sparse_accumulate(t, X, indices, axis=0, f=1, W=None):
    result = np.moveaxis(t.copy(), axis, 0)
    for position, index in np.ndenumerate(indices):
        result[index] += f * X[(slice(None),) * axis + position]
    return np.moveaxis(result, 0, axis)


def adam(m, v, weight=0, time_step=None, weight_decay=0, beta1=None, beta2=None, epsilon=1e-7):
    if time_step is not None:
        m, v = m / (1 - beta1 ** (time_step + 1)), v / (1 - beta2 ** (time_step + 1))
    return m / (np.sqrt(v) + epsilon) + weight_decay * weight


def adamax(m, v, weight=0, time_step=None, weight_decay=0, beta1=0.9, epsilon=1e-7):
    return m / (1 - beta1 ** (time_step + 1)) / (v + epsilon) + weight_decay * weight


def moments(first=np.float32, second=np.float32):
    return sample((2, 3), first), sample((2, 3), second, 0.1)


def update_dtype(m, v, weight=None, weight_decay=0, **others):
    return weight.dtype if isinstance(weight_decay, np.ndarray) or weight_decay else m.dtype


def adam_var_update(t, x, r1, r2, learning_rate, max_weight_norm=np.inf):
    ratio = min(r1**0.5, max_weight_norm) / r2**0.5 if r1 and r2 and max_weight_norm else 1
    return t - learning_rate * ratio * x


def norms(r1, r2, *args, dtype=np.float32):
    return Case(sample((3,), dtype), sample((3,)), scalar(r1), scalar(r2), *args)


HALF_WEIGHT = sample((2, 3), np.float16)
ADAM = [
    Case(*moments(), epsilon=0.5),
    Case(*moments(), time_step=scalar(0), beta1=0.9, beta2=0.75),
    Case(*moments(np.float16), time_step=scalar(2, np.int32), beta1=scalar(0.5), beta2=0.75),
    Case(*moments(), weight=HALF_WEIGHT, weight_decay=0.1, epsilon=scalar(0.25)),
    Case(*moments(BFLOAT16, np.float16), weight=sample((2, 3)), weight_decay=scalar(0)),
    Case(*moments(), weight=HALF_WEIGHT, weight_decay=0.0),
    Case(*moments(np.float64, np.float64), time_step=scalar(1, np.uint32), beta1=0.9, beta2=0.6),
]
# Squaring first would overflow float16.
LARGE_HALF = Case(np.float16([1]), np.float16([1000]), 0.99)
NOT_FINITE = np.float32([np.nan, np.inf, 1])

ROWS = [
    writer(
        var_updates.accumulate_,
        lambda t, X, f=1: t + np.squeeze(f) * X,
        [
            *update_cases(),
            Case(np.int64([2**62, 1]), np.int32([1, -2])),
            Case(np.uint32([9, 5]), np.uint32([1, 2]), -2.0),
            Case(np.int32([1, 2]), np.int32([4, 6]), scalar(0.5)),
            Case(sample((2,), np.complex64), sample((2,), np.complex64)),
        ],
    ),
    writer(
        var_updates.accumulate_square_,
        lambda t, X, f=1: t + np.squeeze(f) * X**2,
        [
            *update_cases(),
            Case(sample((2,)), sample((2,))),
            Case(np.float16([1]), np.float16([1000]), 0.01),
        ],
    ),
    writer(
        var_updates.accumulate_mean_,
        lambda t, X, step: (t * np.squeeze(step) + X) / (np.squeeze(step) + 1),
        [
            *(case for i, case in enumerate(update_cases(3)) if i != 2),  # Its step is float16.
            Case(sample((2,)), sample((2,), np.float16), scalar([2], np.uint32)),
        ],
    ),
    writer(
        var_updates.accumulate_moving_average_,
        lambda t, X, f: f * t + (1 - f) * X,
        update_cases(),
    ),
    writer(
        var_updates.accumulate_moving_average_square_,
        lambda t, X, f: f * t + (1 - f) * X**2,
        [*update_cases(), LARGE_HALF],
    ),
    writer(
        var_updates.accumulator_scale_,
        lambda t, f: np.where(f == 0, 0, f * t),
        [
            Case(sample((2, 3)), 0.5),
            Case(sample((2, 3), np.float16), sample((2, 3))),
            Case(sample((3,), np.int32), 3),
            Case(NOT_FINITE, scalar(0)),
        ],
    ),
    writer(
        var_updates.accumulator_zero_,
        np.zeros_like,
        [Case(NOT_FINITE), *(Case(sample((2,), d)) for d in (np.uint32, bool, FLOAT8S[0]))],
    ),
    writer(
        var_updates.sparse_accumulate_,
        sparse_accumulate,
        [
            Case(sample((4, 2)), sample((5, 2)), np.int32([1, 3, 1, 0, 3])),
            Case(sample((2, 3), np.float16), sample((2, 2, 1)), np.uint32([[2], [0]]), 1, 0.5),
            Case(sample((3,)), sample((), np.float16), scalar(2, np.int32), f=scalar(2)),
            Case(sample((3,), np.int32), np.int32([4]), np.int32([0]), W=sample((3,))),
        ],
    ),
    writer(
        var_updates.copy_var_update_,
        lambda t, X: X,
        [Case(sample((2, 3), d), sample((2, 3), d)) for d in (np.float32, np.int64, FLOAT8S[1])],
    ),
    Row(var_updates.adam_updater, adam, ADAM, update_dtype, Gradient.STOPS),
    Row(var_updates.lamb_updater, adam, ADAM[:4], update_dtype, Gradient.STOPS),
    Row(
        var_updates.adamax_updater,
        adamax,
        [
            Case(*moments(), time_step=scalar(0)),
            Case(*moments(), weight=HALF_WEIGHT, time_step=scalar(3), weight_decay=0.5, epsilon=1),
        ],
        update_dtype,
        Gradient.REFUSED,
    ),
    writer(
        var_updates.adam_var_update,
        adam_var_update,
        [
            norms(9, 4, 0.1),
            norms(9, 4, scalar(0.1), 2, dtype=np.float16),
            norms(9, 4, 0.1, scalar(5)),
            norms(0, 4, 0.1, 2),
            norms(9, 0, 0.1, 2),
            norms(9, 4, 0.1, 0),
            norms(9, 4, scalar(0.1), scalar(0)),
        ],
    ),
]
