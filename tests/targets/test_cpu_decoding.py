"""The CPU's forms for a few tokens at a time: attention to a cache, and products with `w.T`."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import popxl
from popxl import ops
from popxl.runtime.compile.compiler import obtain_executable
from tests.lowering.helpers import computation, scratch_bytes
from tests.ops.table import BFLOAT16
from tests.programs import load, run, store
from tests.values.helpers import long

generator = np.random.default_rng(0)


def attention(query, key, value, mask):
    query, key, value = (x.astype(float) for x in (query, key, value))
    key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT / np.sqrt(query.shape[-1])
    powers = np.exp(scores - scores.max(-1, keepdims=True)) * mask
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ value


@pytest.mark.parametrize(
    ("queries", "dtype", "tolerance", "placement"),
    [
        (1, np.float32, 1e-5, "folded"),
        long(20, BFLOAT16, 2e-2, "spread"),
        long(70, np.float64, 1e-12, "folded"),
        long(3, np.float16, 2e-3, "mixed"),
    ],
)
def test_each_replica_attends_to_its_own_part_of_a_cache(queries, dtype, tolerance, placement):
    shapes = (4, 2, 4, queries, 8), (4, 2, 2, 700, 8), (4, 2, 2, 700, 6)
    arrays = [generator.normal(0, 1.5, shape).astype(dtype) for shape in shapes]
    filled = np.array([[0, 0], [1, 257], [700, 256], [0, 520]]).reshape(4, 2, 1, 1, 1)
    mask = (np.arange(700) < filled) & (generator.random((queries, 700)) < 0.8)
    mask[2, 0, ..., :300] = False
    actual = run(ops.attention, *arrays, mask, replicas=4, placement=placement)
    assert_allclose(actual.astype(float), attention(*arrays, mask), tolerance, tolerance)


def test_a_long_cache_is_neither_copied_nor_scored_whole():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros((2, 8192, 32), "f"))
        x, start = load(np.zeros((2, 32, 32), "f"))[1], load(np.int32(0))[1]
        ops.dynamic_update_(cache, start, x, [1], [32], True)
        is_seen = ops.less(popxl.constant(np.arange(8192)), start + 32)
        store(ops.attention(x, cache, cache, is_seen))
    assert scratch_bytes(ir) < cache.nelms


@pytest.mark.parametrize("rows", [(3, 7), (1, 1)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_few_rows_times_a_transposed_matrix(replicas, rows):
    x, w = (generator.normal(size=(replicas, *s)).astype("f") for s in ((*rows, 260), (330, 260)))
    arrays = (x, w) if replicas > 1 else (x[0], w[0])
    actual = run(lambda x, w: x @ w.T, *arrays, replicas=replicas, placement="folded")
    assert_allclose(actual, (x.astype(float) @ w.mT[:, None]).reshape(actual.shape), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 4])
def test_few_rows_times_a_transposed_matrix_may_give_another_type(rows):
    x, w = (generator.integers(-1, 2, shape).astype("f") for shape in ((rows, 300), (300, 300)))
    product = popxl.custom_op(lambda x, w: jnp.inner(x, w, preferred_element_type=jnp.float16))
    np.testing.assert_array_equal(run(product, x, w), (x @ w.T).astype(np.float16), strict=True)


def test_a_rotary_table_is_computed_once_for_all_its_readers():
    angles, x = (generator.normal(size=s).astype("f") for s in ((48, 1, 32), (48, 9, 32)))

    def build(angles, x):
        table = ops.cos(angles)
        return x * table, x[:, :3] * table

    ir = popxl.Ir()
    with ir.main_graph:
        for t in build(load(angles)[1], load(x)[1]):
            store(t)
    text = obtain_executable(ir._program, computation(ir)).compiled.as_text()
    assert text.count(" cosine(") == 1
    assert_allclose(run(build, angles, x)[0], x * np.cos(angles), atol=1e-6)
