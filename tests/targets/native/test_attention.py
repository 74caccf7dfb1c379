"""The native attention on drawn shapes and between guard pages, against PyTorch."""

import math

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.targets.attention.form import Causal, Combine, Scale, Select
from popxl.targets.cpu.native.attention.backward import gradients
from popxl.targets.cpu.native.attention.forward import attend
from popxl.targets.cpu.native.attention.rows import Kind, Layout, Placed, Sizes
from popxl.targets.cpu.native.vectors import BFLOAT16
from tests.programs import run
from tests.targets.native.guarded import CPUS, between_guards, guarded
from tests.targets.native.test_product import drawn_size
from tests.values.helpers import gradients_of, long

SCALE = 0.25
MASKS = {
    "causal": Causal(0, -math.inf, is_added=False),
    "bool": Select(0, True, -math.inf),
    "added": Combine("add", 0),
}


def in_one_array(x):
    """Place `(groups, members, tokens, depth)`."""
    starts = np.arange(math.prod(x.shape[:2])) * x[0, 0].size
    return Placed(Layout(x.dtype, False, False), x, starts, 0, x.shape[-1])


def by_address(x, members, kept):
    """Place each of `(groups, 1, tokens, depth)` in an entry, which has guards of its own."""
    kept += (entries := [*map(guarded, x)])
    table = np.array([[each.ctypes.data, 0] for each in entries])
    records = np.arange(len(x)).repeat(members)
    return Placed(Layout(x.dtype, True, False), table, 0, records, x.shape[-1])


def as_rows(x):
    return x.swapaxes(1, 2).reshape(len(x), -1, x.shape[-1])


def in_torch(query, key, value, added, grad):
    """Return the result and the gradients, as the kernels arrange them."""
    operands = [torch.tensor(x.astype(float), requires_grad=True) for x in (query, key, value)]
    q, k, v = (x.expand(*query.shape[:2], -1, -1) for x in operands)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(added), scale=SCALE)
    y.backward(torch.tensor(grad.astype(float)))
    return [as_rows(x.detach().numpy()) for x in (y, *(x.grad for x in operands))]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("dtype", "depths", "mask", "most_queries", "has_gradient"),
    [
        (np.float16, (32, 16), "bool", 1, False),
        long(BFLOAT16, (21, 3), "causal", 250, True),
        long(np.float32, (16, 35), "added", 40, True),
    ],
)
def test_any_size_gives_torchs_results(cpu, dtype, depths, mask, most_queries, has_gradient):
    rng, kept = np.random.default_rng(most_queries), []

    def normal(*shape):
        return rng.normal(size=(groups, *shape)).astype(dtype)

    with between_guards(cpu):
        for _ in range(15):
            groups, members = rng.integers(1, 3), rng.integers(1, 3) if has_gradient else 2
            queries, keys = drawn_size(rng, most_queries), drawn_size(rng, 700)
            query, grad = (normal(members, queries, depth) for depth in depths)
            key, value = (normal(1, keys, depth) for depth in depths)
            # Some queries see no key at all.
            ends = rng.integers(0, keys + 1, (groups, members, queries, 1))
            is_seen = np.tri(queries, keys) > 0 if mask == "causal" else np.arange(keys) < ends
            bias = normal(members, queries, keys) if mask == "added" else 0
            added = np.where(is_seen, bias, -np.inf)
            sides = {"causal": [], "bool": [is_seen], "added": [added.astype(dtype)]}[mask]
            placed = [
                in_one_array(query),
                *(by_address(x, members, kept) for x in (key, value)),
                *map(in_one_array, [*sides, grad]),
            ]
            layouts = tuple(x.layout for x in placed)
            kind = Kind(layouts, *depths, (Scale(SCALE), MASKS[mask]), (), True, None)
            sizes = Sizes(groups, members, members * queries, keys, 0, 0)
            saved = attend(kind._replace(layouts=layouts[:-1]), sizes, placed[:-1], has_gradient)
            found = saved[0], *(gradients(kind, sizes, placed, *saved) if has_gradient else ())
            expected = in_torch(query, key, value, added.astype(float), grad)
            for x, wanted in zip(found, expected, strict=False):
                np.testing.assert_allclose(x[..., : wanted.shape[-1]], wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("empty", [*map(long, ["batch", "keys", "depth", "values"]), "queries"])
def test_a_size_of_zero_is_left_to_the_plain_form(empty):
    sizes = {"batch": 2, "queries": 256, "keys": 256, "depth": 32, "values": 16} | {empty: 0}
    batch, queries, keys, depth, values = sizes.values()
    shapes = (queries, depth), (keys, depth), (keys, values)
    arrays = [np.ones((batch, 2, *shape), np.float32) for shape in shapes]
    result, *grads = run(lambda *x: [ops.attention(*x), *gradients_of(ops.attention, *x)], *arrays)
    np.testing.assert_allclose(
        result, np.full((batch, 2, queries, values), bool(keys)), strict=False
    )
    for grad, x, wanted in zip(grads, arrays, (0, 0, queries / max(keys, 1)), strict=True):
        np.testing.assert_allclose(grad, x * wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("window", [37, 100])
def test_a_query_that_sees_no_key_of_a_block_gets_no_gradient_from_it(window):
    """The last query that does see one may be anywhere in a tile."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 320, 16), np.float32)
    back = np.subtract.outer(np.arange(320), np.arange(320))
    mask = (back >= 0) & (back < window)

    def build(*operands):
        return gradients_of(lambda q, k, v: ops.attention(q, k, v, popxl.constant(mask)), *operands)

    peers = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    y = torch.nn.functional.scaled_dot_product_attention(*peers, torch.tensor(mask))
    expected = torch.autograd.grad(y.sum(), peers)
    for found, wanted in zip(run(build, q, k, v), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_key_whose_score_is_minus_infinity_is_not_hidden():
    q, (k, v) = np.ones((2, 256, 16), np.float32), np.ones((2, 2, 256, 16), np.float32)
    k[:, 100], v[:, 100] = -np.inf, np.nan
    found = run(lambda q, k, v: ops.attention(q, k, v, is_causal=True), q, k, v)
    assert np.isnan(found[:, 100:]).all() and np.isfinite(found[:, :100]).all()


@pytest.mark.parametrize("queries", [1, 700])
def test_values_near_the_largest_float_are_averaged_without_overflow(queries):
    rng = np.random.default_rng(0)
    query, key = (rng.normal(size=(2, n, 16)).astype("f") / 9 for n in (queries, 777))
    value = rng.uniform(1e38, 3e38, (2, 777, 16)).astype("f")
    value[1] *= np.float32(1e-37)
    wide = (torch.tensor(x).double() for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide).numpy()
    np.testing.assert_allclose(run(ops.attention, query, key, value), expected, 1e-5)


@pytest.mark.parametrize("is_causal", [False, long(True)])
@pytest.mark.parametrize(
    ("tokens", "added", "spread"),
    [(200, -2, 1), long(400, -2, 1), long(400, -300, 100), long(400, -1e4, 1)],
)
def test_a_finite_triangle_is_added_and_hides_nothing(tokens, added, spread, is_causal):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, tokens, 16), np.float32)
    q, ones = q * np.float32(spread), np.ones((tokens, tokens), np.float32)
    mask = added * np.triu(ones, 3)

    def attend(q, k, v):
        return ops.attention(q, k, v, popxl.constant(mask), is_causal=is_causal)

    peers = [torch.tensor(x.astype(float), requires_grad=True) for x in (q, k, v)]
    whole = np.where(np.triu(ones, 1) * is_causal, -np.inf, mask.astype(float))
    y = torch.nn.functional.scaled_dot_product_attention(*peers, torch.tensor(whole))
    expected = y.detach(), *torch.autograd.grad(y.sum(), peers)
    found = run(lambda *xs: [attend(*xs), *gradients_of(attend, *xs)], q, k, v)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * spread * float(abs(wanted).max()))


@pytest.mark.parametrize("poisoned", [1, long(2)])
def test_a_nan_behind_a_finite_mask_counts(poisoned):
    operands = np.ones((3, 2, 256, 16), np.float32)
    operands[poisoned, 0, -1] = np.nan
    mask = np.triu(np.full((256, 256), -1e4, np.float32), 1)
    found = run(lambda *xs: ops.attention(*xs, popxl.constant(mask)), *operands)
    assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()


@pytest.mark.long
def test_a_gradient_of_nan_reaches_the_keys_behind_a_finite_mask():
    mask, factors = np.triu(np.full((600, 600), -1e4, np.float32), 1), np.ones((600, 1), np.float32)
    factors[0] = np.nan

    def scaled(*operands):
        return ops.attention(*operands, popxl.constant(mask)) * popxl.constant(factors)

    grads = run(lambda *xs: gradients_of(scaled, *xs), *np.ones((3, 1, 600, 16), np.float32))
    assert np.isnan(grads[1]).all() and np.isnan(grads[2]).all()
