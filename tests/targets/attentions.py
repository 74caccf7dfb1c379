"""Attention as programs write it. Each way is written once, and runs on popxl and on PyTorch."""

import math
import types

import ml_dtypes
import numpy as np
import torch

import popxl
from popxl import ops
from popxl.targets import CPU
from tests.programs import run

HEADS, TOKENS, DEPTH = 4, 40, 8
SHAPE = (2, HEADS, TOKENS, DEPTH)
VISIBLE = np.tri(TOKENS, dtype=bool)

IN_POPXL = types.SimpleNamespace(
    softmax=lambda x: ops.softmax(x, -1),
    permute=ops.transpose,
    where=ops.where,
    einsum=ops.einsum,
    tanh=ops.tanh,
    greater=ops.greater,
    copy=ops.identity,
    constant=lambda data, like=None: popxl.constant(data, like and like.dtype),
    widen=lambda x: ops.cast(x, popxl.float32),
    narrow=lambda x, like: ops.cast(x, like.dtype),
    attention=ops.attention,
)
IN_TORCH = types.SimpleNamespace(
    softmax=lambda x: torch.softmax(x, -1),
    permute=torch.permute,
    where=torch.where,
    einsum=torch.einsum,
    tanh=torch.tanh,
    greater=torch.greater,
    copy=torch.clone,
    constant=lambda data, like=None: torch.as_tensor(data),
    widen=lambda x: x,
    narrow=lambda x, like: x,
    attention=lambda *operands, **options: torch.nn.functional.scaled_dot_product_attention(
        *operands, **options, enable_gqa=True
    ),
)


def quick_to_compile(jaxpr):
    return CPU.xla_options(jaxpr) | {"xla_backend_optimization_level": 0}


def normal(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


def swapped(m, x):
    rank = len(x.shape)
    return m.permute(x, (*range(rank - 2), rank - 1, rank - 2))


def causal(m, q, k, v, fill=-1e4):
    mask = m.constant(np.where(np.tri(q.shape[-2], dtype=bool), 0, fill), q)
    return m.softmax(q @ swapped(m, k) * 0.25 + mask) @ v


def selected(m, q, k, v):
    """The mask is computed from constants, as in the GPT-2 example."""
    positions = m.constant(np.arange(TOKENS)) + 0
    future = m.greater(positions, positions.reshape((TOKENS, 1)))
    return m.softmax(m.where(future, m.constant(-np.inf, q), q @ swapped(m, k) / math.sqrt(8))) @ v


def transposed(m, q, k, v):
    scores = 0.5 * (k @ swapped(m, q * 0.5)) - m.constant(6e4 * ~VISIBLE.T, q)
    weights = m.softmax(m.copy(swapped(m, scores)))
    return swapped(m, swapped(m, v) @ swapped(m, weights))


def tokens_first(m, q, k, v):
    scores = m.einsum("bqhd,bkhd->bqhk", q, k)
    scores = m.where(m.constant(VISIBLE[:, None]), scores, m.constant(-6e4, q))
    return m.einsum("bkhd,bqhk->bqhd", v, m.softmax(scores))


def with_casts(m, q, k, v):
    scores = q @ swapped(m, k) * 0.25 + m.constant(-1e4 * ~VISIBLE, q)
    return m.narrow(m.softmax(m.widen(scores)), v) @ v


def groups_as_rows(m, q, k, v):
    scores = (q.reshape((2, 2, -1, DEPTH)) @ swapped(m, k)).reshape((2, HEADS, TOKENS, TOKENS))
    weights = m.softmax(scores * 0.25 + m.constant(-1e4 * ~VISIBLE, q))
    return weights.reshape((2, 2, -1, TOKENS)) @ v


def padded(m, q, k, v, padding):
    return m.softmax(q @ swapped(m, k) * 0.25 + padding) @ v


def causal_and_padded(m, q, k, v, padding):
    scores = (q @ swapped(m, k)).reshape((-1, TOKENS, TOKENS)) + m.constant(-1e4 * ~VISIBLE, q)
    return m.softmax(scores.reshape((2, HEADS, TOKENS, TOKENS)) + padding) @ v


def chosen(m, q, k, v, is_kept):
    return m.softmax(m.where(is_kept, q @ swapped(m, k), m.constant(-1e4, q))) @ v


def capped_and_weighted(m, q, k, v, temperature, head_weights):
    scores = m.tanh(q @ swapped(m, k) / temperature) * 5 + m.constant(-1e4 * ~VISIBLE, q)
    return (m.softmax(scores) * head_weights) @ v


def after_a_prefix(m, q, k, v):
    is_visible = m.constant(np.tri(TOKENS, 57, 17, dtype=bool))
    return m.softmax(m.where(is_visible, q @ swapped(m, k), m.constant(-np.inf, q))) @ v


def asked_for(m, q, k, v):
    return m.attention(q, k, v, is_causal=True)


def asked_for_with_a_mask(m, q, k, v, mask):
    return m.attention(q, k, v, mask, scale=0.3)


def left_padding(fill):
    """The first sequence's first queries see nothing but padding."""
    return np.float32(np.where(np.arange(TOKENS) < np.reshape([5, 0], (2, 1, 1, 1)), fill, 0))


def with_an_empty_row():
    mask = np.random.default_rng(1).random((2, 1, TOKENS, TOKENS)) < 0.7
    mask[0, 0, 3] = False
    return mask


GROUPED = (2, 2, TOKENS, DEPTH)
# The function, the shapes of its query, key and value, and its other operands.
WAYS = {
    "causal": (causal, [SHAPE] * 3),
    "one head": (causal, [(TOKENS, DEPTH), (TOKENS, DEPTH), (TOKENS, 3)]),
    "selected": (selected, [SHAPE[1:]] * 3),
    "transposed": (transposed, [SHAPE] * 3),
    "tokens first": (tokens_first, [(2, TOKENS, HEADS, DEPTH)] * 3),
    "with casts": (with_casts, [SHAPE] * 3),
    "groups broadcast": (causal, [(2, 3, TOKENS, DEPTH), *[(2, 1, TOKENS, DEPTH)] * 2]),
    "groups as rows": (groups_as_rows, [SHAPE, GROUPED, GROUPED]),
    "padded": (padded, [SHAPE] * 3, left_padding(-np.inf)),
    "causal and padded": (causal_and_padded, [SHAPE] * 3, left_padding(-50)),
    "chosen": (chosen, [SHAPE] * 3, with_an_empty_row()),
    "capped": (capped_and_weighted, [SHAPE] * 3, np.float32(4), *normal((HEADS, 1, 1))),
    "after a prefix": (after_a_prefix, [SHAPE, *[(2, HEADS, 57, DEPTH)] * 2]),
    "asked for": (asked_for, [SHAPE, GROUPED, GROUPED]),
    "asked for, masked": (asked_for_with_a_mask, [SHAPE, GROUPED, GROUPED], with_an_empty_row()),
}


def operands_of(way, dtype):
    function, shapes, *others = WAYS[way]
    others = [np.asarray(x) if x.dtype == bool else np.asarray(x, dtype) for x in others]
    return function, [*normal(*shapes, dtype=dtype), *others]


def _weights(shape):
    """The gradient of the result. Half precision holds it exactly."""
    return np.random.default_rng(2).integers(-8, 8, shape) / 8


def training(function):
    """Return what builds `function` and the gradients of its first three operands."""

    def build(*tensors):
        graph = popxl.gir().create_graph(lambda *ts: function(IN_POPXL, *ts), *tensors)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:3])
        site = ops.call_with_info(graph, *tensors)
        result = site.outputs[0]
        grad = popxl.constant(_weights(result.shape), result.dtype)
        return result, *ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))

    return build


def in_popxl(function, arrays, **options):
    return run(training(function), *arrays, **options)


def in_torch(function, arrays):
    tensors = [torch.as_tensor(x if x.dtype == bool else x.astype(np.float64)) for x in arrays]
    factors = [t.requires_grad_() for t in tensors[:3]]
    result = function(IN_TORCH, *tensors)
    grads = torch.autograd.grad(result, factors, torch.as_tensor(_weights(result.shape)))
    return [t.detach().numpy() for t in (result, *grads)]


def assert_close(actual, expected, units=32, half_units=2):
    """Compare to within some units in the last place of the largest element."""
    for found, wanted in zip(actual, expected, strict=True):
        eps = float(ml_dtypes.finfo(found.dtype).eps) * (
            half_units if found.itemsize < 4 else units
        )
        found, wanted = np.float64(found), np.float64(wanted)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=eps * largest)
