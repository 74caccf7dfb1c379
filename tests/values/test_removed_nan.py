"""A NaN that the program removes stays removed: behind a mask, or when an accumulation restarts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.ops import var_updates
from tests.programs import run
from tests.values.helpers import gradients_of, long

DEPTH = 8


def over_visible_keys(q, k, v, visible):
    """Return attention and the gradients of its sum. Each query is given only the keys it sees."""
    q, k, v = (x.astype(float) for x in (q, k, v))
    out, dq, dk, dv = (np.zeros_like(x) for x in (q, q, k, v))
    visible, scale = np.broadcast_to(visible, (*q.shape[:2], k.shape[1])), DEPTH**-0.5
    for head, row in np.ndindex(q.shape[:2]):
        seen = head * len(k) // len(q), visible[head, row]
        if seen[1].any():
            with np.errstate(invalid="ignore"):
                powers = np.exp(k[seen] @ q[head, row] * scale)
                p, dp = powers / powers.sum(), v[seen].sum(1)
                ds = p * (dp - p @ dp) * scale
                out[head, row], dq[head, row] = p @ v[seen], ds @ k[seen]
                dk[seen] += np.outer(ds, q[head, row])
                dv[seen] += p[:, None]
    return out, dq, dk, dv


def operands(queries, keys, dtype, groups=2):
    generator = np.random.default_rng(0)
    shapes = (4, queries, DEPTH), *[(groups, keys, DEPTH)] * 2
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


def with_gradients(attend):
    def build(q, k, v, mask):
        def of_floats(q, k, v):
            return attend(q, k, v, popxl.graph_input(mask.shape, mask.dtype))

        graph = popxl.gir().create_graph(of_floats, q, k, v)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:3])
        site = ops.call_with_info(graph, q, k, v, mask)
        ones = popxl.constant(np.ones(q.shape), q.dtype)
        return site.outputs[0], *ops.call(info.graph, ones, inputs_dict=info.inputs_dict(site))

    return build


def assert_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, *(1e-4, 1e-4) if x.dtype == np.float32 else (4e-3, 1e-2))


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [(1, 300, "f4"), (9, 20, "f2"), long(1, 20, "f4"), long(9, 1024, "f2"), long(520, 520, "f4")],
)
@pytest.mark.parametrize("kind", ["bool", long("added"), long("keys only")])
def test_padding_that_is_not_finite_reaches_no_result_and_no_gradient(queries, keys, dtype, kind):
    (q, k, v), filled = operands(queries, keys, dtype), np.arange(keys) < keys // 2 - 3
    visible = filled if kind == "keys only" else filled & np.tri(queries, keys, 3, bool)
    k[:, ~filled], v[0, ~filled], v[1, ~filled] = np.nan, np.inf, np.nan
    if visible.ndim > 1 and queries > 1:
        visible[2], q[:, 2] = False, np.nan
    mask = np.where(visible, 0, -np.inf).astype(dtype) if kind == "added" else visible
    expected = over_visible_keys(q, k, v, visible)
    assert np.isfinite(expected[0]).all()
    assert_same(run(with_gradients(ops.attention), q, k, v, mask), expected)


@pytest.mark.parametrize("tokens", [12, long(300), long(512)])
@pytest.mark.parametrize("is_causal", [True, long(False)])
def test_a_value_that_is_not_finite_reaches_just_the_queries_that_see_it(tokens, is_causal):
    (q, k, v), visible = operands(tokens, tokens, np.float32), np.tri(tokens, dtype=bool)
    v[0, 5, 1], v[0, 7, 1], v[0, 3, 2], v[1, 9, 0] = np.inf, np.nan, -np.inf, np.nan
    clean = np.nan_to_num(v, posinf=0, neginf=0)

    def attend(q, k, v, mask):
        return ops.attention(q, k, v, None if is_causal else mask, is_causal=is_causal)

    stacked = [np.stack(pair) for pair in [(q, q), (k, k), (v, clean), (visible, visible)]]
    found = run(with_gradients(attend), *stacked, replicas=2)
    assert_same([x[1] for x in found], over_visible_keys(q, k, clean, visible))
    out, dq, _, dv = over_visible_keys(q, k, v, visible)
    assert_same([found[0][0], found[3][0]], [out, dv])
    assert_array_equal(np.isfinite(found[1][0]), np.isfinite(dq))


@pytest.mark.parametrize(("tokens", "dtype"), [(512, "f4"), long(511, "f4"), long(530, "f2")])
def test_where_clears_the_probabilities_of_a_query_that_sees_no_key(tokens, dtype):
    def attend(q, k, v, mask):
        scores = ops.where(mask, q @ k.transpose((0, 2, 1)) * DEPTH**-0.5, -np.inf)
        return ops.where(mask, ops.softmax(scores, -1), 0.0) @ v

    q, k, v = operands(tokens, tokens, dtype, groups=4)
    visible = np.tri(tokens, dtype=bool) & (np.arange(tokens) >= 7)
    assert_same(run(with_gradients(attend), q, k, v, visible), over_visible_keys(q, k, v, visible))


RESTARTS = {
    "mean": lambda t, x, zero: var_updates.accumulate_mean_(t, x, zero),
    "average": lambda t, x, zero: var_updates.accumulate_moving_average_(t, x, zero),
    "squares": lambda t, x, zero: var_updates.accumulate_moving_average_square_(t, x, zero),
    "scaled_add": lambda t, x, zero: ops.scaled_add_(t, x, a=zero),
    "scale": lambda t, x, zero: var_updates.accumulator_scale_(t, zero) + x,
}


@pytest.mark.parametrize("dtype", [np.float16, long(np.float32)])
def test_an_accumulation_that_restarts_forgets_the_old_value_whole(dtype):
    def build(old, x, zero, half):
        factors = 0, zero, half
        return [f(ops.identity(old), x, factor) for factor in factors for f in RESTARTS.values()]

    old = np.array([np.nan, np.inf, -np.inf, 5], dtype)
    found = np.array(run(build, old, np.ones(4, dtype), np.float32(0), np.float32(0.5)))
    restarted, continued = np.split(found, [2 * len(RESTARTS)])
    assert_array_equal(restarted, np.ones_like(restarted))
    assert_array_equal(continued[:, :3], [old[:3]] * len(RESTARTS))


def test_a_factor_of_0_has_its_gradient():
    def build(x, a):
        return gradients_of(lambda x, a: ops.scaled_add(x, x, a=a), x, a)

    assert run(build, np.float32([2, 3]), np.float32(0))[1] == 5
