"""Remote buffers and mapped variables, given by address: their values, and what is copied."""

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.lowering.pipeline import lower_roots
from popxl.lowering.replicas.placement import Placement
from tests.lowering.helpers import graph_of, scratch_bytes
from tests.programs import PLACEMENTS, load, store
from tests.values.helpers import long

pytestmark = pytest.mark.on_a_cpu

BFLOAT16 = ml_dtypes.bfloat16
TYPES = [np.float16, long(BFLOAT16), long(np.float32)]
EVERYWHERE = [PLACEMENTS[1], *(pytest.param(p, marks=pytest.mark.long) for p in PLACEMENTS[::2])]


def small_numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def table_of(arrays, replicas=1):
    """Return a buffer with a variable in each entry, which has a row for each replica."""
    own = popxl.gir().replica_grouping(group_size=1)
    dtype = popxl.dtype.as_dtype(arrays.dtype)
    table = popxl.remote_buffer(arrays.shape[1 + (replicas > 1) :], dtype, len(arrays))
    return table, [
        popxl.remote_variable(x, table, i, replica_grouping=own) for i, x in enumerate(arrays)
    ]


def product(x, w):
    return ops.matmul(x, w, output_type=popxl.float32)


def exact(x, w):
    return x.astype(np.float32) @ w.astype(np.float32)


@pytest.mark.parametrize("placement", EVERYWHERE)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rows", [1, long(7), long(40)])
def test_products_read_each_replicas_entry_where_it_lies(placement, dtype, rows):
    w, x = small_numbers((3, 4, 1030, 520), dtype), small_numbers((4, rows, 520), dtype, 1)
    offsets, ir = np.array([2, 0, 1, 2], np.int32), popxl.Ir(4)
    with ir.main_graph:
        table, _ = table_of(w, 4)
        (xs, rows), (source, offset) = load(x[0]), load(offsets[0])
        entry, layer = ops.remote_load(table, offset), lambda x, w: product(x, w.T)
        callee = graph_of(layer, rows, entry)
        sinks = [
            store(ops.call(callee, rows, entry)[0]),
            store(ops.call(callee, rows, ops.remote_load(table, 1))[0]),
            store(product(rows, entry[500:1020, 7:])),
            store(ops.collectives.replicated_all_reduce(product(rows, entry[:520]))),
        ]
    with popxl.Session(ir, "cpu", placement=placement) as session:
        found = session.run({xs: x, source: offsets})
        assert session.report().temporary_bytes < w[0].nbytes / 2
    own = w[offsets, range(4)]
    expected = [
        exact(x, own.mT),
        exact(x, w[1].mT),
        exact(x, own[:, 500:1020, 7:]),
        np.stack([exact(x, own[:, :520]).sum(0)] * 4),
    ]
    for sink, wanted in zip(sinks, expected, strict=True):
        np.testing.assert_array_equal(found[sink], wanted, strict=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_gathers_and_slices_copy_only_what_they_pick(dtype):
    w, ir = small_numbers((2, 3000, 128), dtype), popxl.Ir()
    picked = np.array([[5, 2999], [0, 5]], np.int32)
    with ir.main_graph:
        table, _ = table_of(w)
        source, indices = load(picked)
        entry = ops.remote_load(table, 1)
        window = ops.dynamic_slice(entry, indices[0, :1], [0], [3], False)
        sinks = [
            *map(store, [ops.gather(entry, indices), window, entry[7:90:9, 64:], entry.T[:, 4]])
        ]
    with popxl.Session(ir, "cpu") as session:
        found = session.run({source: picked})
    for sink, wanted in zip(
        sinks, [w[1][picked], w[1, 5:8], w[1, 7:90:9, 64:], w[1, 4]], strict=True
    ):
        np.testing.assert_array_equal(found[sink], wanted, strict=True)
    assert scratch_bytes(ir) < w[0].nbytes / 20


@pytest.mark.parametrize("placement", EVERYWHERE)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("is_called", [True, long(False)])
def test_a_cache_is_patched_and_read_in_its_entry(placement, dtype, is_called):
    """Keys and values share a buffer, and the transfers are graphs, as in the add-ons."""
    layers, shape, ir = 2, (2, 2000, 64), popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        table = popxl.remote_buffer(shape, popxl.dtype.as_dtype(dtype), 2 * layers)
        (rows, row), (positions, position) = (
            load(np.zeros((2, 1, 64), dtype)),
            load(np.zeros(1, np.int32)),
        )

        def attend(keys: popxl.TensorByRef, values: popxl.TensorByRef, row, position):
            ops.dynamic_update_(keys, position, row, [1], [1], False)
            ops.dynamic_update_(values, position, row + row, [1], [1], False)
            return product(row @ keys.transpose((0, 2, 1)), values)

        def fetch(i):
            return ops.remote_load(table, i), ops.remote_load(table, i + 1)

        def put(i, keys, values):
            ops.remote_store(table, i + 1, values)
            ops.remote_store(table, i, keys)

        zero, specs = popxl.constant(0), [popxl.TensorSpec(shape, row.dtype)] * 2
        graphs = (
            graph_of(fetch, zero),
            graph_of(attend, *specs, row, position),
            graph_of(put, zero, *specs),
        )

        def layer(i, total, row, position):
            if is_called:
                caches = ops.call(graphs[0], i)
                total += ops.call(graphs[1], *caches, row, position)[0]
                ops.call(graphs[2], i, *caches)
            else:
                caches = fetch(i)
                total += attend(*caches, row, position)
                put(i, *caches)
            return i + 2, total

        carried = zero, popxl.constant(np.zeros((2, 1, 64), np.float32))
        body = graph_of(layer, *carried, row, position)
        carried = ops.repeat(body, layers, *carried, row, position)
        sink = store(
            ops.call(graph_of(layer, *carried, row, position), zero, carried[1], row, position)[1]
        )
    keys = np.zeros((4, *shape), np.float32)
    with popxl.Session(ir, "cpu", placement=placement) as session:
        assert session.report().temporary_bytes < keys.size / 2
        for step in range(3):
            x, at = (
                small_numbers((4, 2, 1, 64), dtype, step),
                np.array([[0], [1999], [7], [7]], np.int32) ^ step,
            )
            keys[range(4), :, at[:, 0]] = x[:, :, 0]
            found = session.run({rows: x, positions: at})[sink]
            np.testing.assert_array_equal(
                found, (layers + 1) * exact(exact(x, keys.mT).astype(dtype), 2 * keys)
            )


@pytest.mark.parametrize(
    ("loaded", "stored"),
    [
        (lambda i: i // 2 % 3, None),
        long(lambda i: ops.where(ops.greater(i, popxl.constant(2)), i - 3, i), None),
        long(lambda i: i % 3, lambda i: i % 2),
        long(lambda i: i // 2, lambda i: i // 3),
    ],
)
def test_a_patch_is_stored_alone_if_its_index_is_computed_again_alike(loaded, stored):
    w, ir = small_numbers((3, 500, 200), np.float32), popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        (table, variables), (source, i) = table_of(w), load(np.int32(0))
        entry = ops.remote_load(table, origin := loaded(i))
        row = popxl.constant(np.full((1, 200), 9, np.float32))
        ops.dynamic_update_(entry, i.reshape((1,)), row, [0], [1], False)
        ops.remote_store(table, target := (stored or loaded)(i), entry)
        sinks = store(origin), store(target)
    with popxl.Session(ir, "cpu") as session:
        assert stored or session.report().temporary_bytes < w[0].nbytes / 20
        for step in range(6):
            origin, target = map(session.run({source: np.int32(step)}).get, sinks)
            w[target] = w[origin]
            w[target, step] = 9
    np.testing.assert_array_equal([*map(session.get_tensor_data, variables)], w)


@pytest.mark.parametrize(("dtype", "used"), [(BFLOAT16, 4000), long(np.float16, 3000)])
def test_attention_reads_the_part_of_an_entry_that_it_uses_where_it_lies(dtype, used):
    cache, query = small_numbers((2, 2, 4000, 64), dtype), small_numbers((2, 1, 64), dtype, 1)
    ir = popxl.Ir()
    with ir.main_graph:
        table, _ = table_of(cache)
        keys, values = (ops.remote_load(table, i)[:, :used] for i in range(2))
        sink = store(ops.attention(popxl.variable(query), keys, values))
    with popxl.Session(ir, "cpu") as session:
        found = session.run()[sink]
        assert session.report().temporary_bytes < cache[0].nbytes / 10
    powers = np.exp(exact(query, cache[0, :, :used].mT) / 8)
    expected = exact(powers / powers.sum(-1, keepdims=True), cache[1, :, :used])
    np.testing.assert_allclose(found.astype(np.float32), expected, rtol=0.01, atol=1e-5)


@pytest.mark.long
def test_a_quantised_product_reads_its_codes_and_scales_where_they_lie():
    packed, ir = popxl.quantize(small_numbers((2048, 1024), np.float32), 8), popxl.Ir()
    with ir.main_graph:
        entries = [ops.remote_load(table_of(x[None])[0], 0) for x in packed]
        sink = store(ops.quantized_matmul(popxl.variable(np.ones((1, 2048), "f")), *entries))
    with popxl.Session(ir, "cpu") as session:
        found = session.run()[sink]
        assert session.report().temporary_bytes < packed[1].nbytes / 4
    np.testing.assert_allclose(found[0], popxl.dequantize(*packed).sum(0), atol=1e-3)


def test_a_loaded_entry_keeps_its_value_when_the_entry_is_overwritten():
    w, x, ir = (
        small_numbers((2, 300, 300), np.float32),
        small_numbers((1, 300), np.float32, 1),
        popxl.Ir(),
    )
    with ir.main_graph, popxl.in_sequence():
        table, variables = table_of(w)
        (source, offset), rows = load(np.int32(0)), popxl.constant(x)
        old = ops.remote_load(table, 0)
        part, sinks = old[:5], [store(rows @ old)]
        patched = ops.dynamic_update(old, popxl.constant([1]), old[2:3], [0], [1], False)
        ops.remote_store(table, offset, ops.remote_load(table, 1) + 1)  # It may be the same entry.
        sinks += [store(rows @ old), store(part), store(rows @ ops.remote_load(table, 0))]
        ops.remote_store(table, 0, patched)
        sinks += [store(rows @ patched), store(rows @ old)]
    new = w[0][[0, 2, *range(2, 300)]]
    with popxl.Session(ir, "cpu") as session:
        found = session.run({source: np.int32(0)})
    expected = x @ w[0], x @ w[0], w[0, :5], x @ (w[1] + 1), x @ new, x @ w[0]
    for sink, wanted in zip(sinks, expected, strict=True):
        np.testing.assert_array_equal(found[sink], wanted)
    np.testing.assert_array_equal(session.get_tensor_data(variables[0]), new)


def test_a_store_does_not_overtake_a_slow_reader():
    w, x, ir = (
        small_numbers((1, 512, 512), np.float32),
        small_numbers((300, 512), np.float32, 1),
        popxl.Ir(),
    )
    with ir.main_graph, popxl.in_sequence():
        table, _ = table_of(w)
        (source, rows), (replacements, new) = load(x), load(w[0])
        reader = graph_of(lambda x: x @ ops.remote_load(table, 0), rows)
        (y,) = ops.call(reader, ops.call(reader, rows)[0] * 0 + rows)
        ops.remote_store(table, 0, new)
        sink = store(y)
    with popxl.Session(ir, "cpu") as session:
        for i in range(10):
            found = session.run({source: x, replacements: w[0] + i + 1})[sink]
            np.testing.assert_array_equal(found, x @ (w[0] + i))


def test_quantised_weights_and_their_scales_are_read_where_they_lie():
    x, ir = small_numbers((1, 1024), np.float32) * 127 / 2, popxl.Ir()
    packed = [popxl.quantize(small_numbers((1024, 1024), np.float32, i), 4) for i in range(2)]
    with ir.main_graph:
        tables = [table_of(np.stack(arrays))[0] for arrays in zip(*packed, strict=True)]
        multiply, rows = popxl.function(ops.quantized_matmul), popxl.variable(x)

        def layer(_, i):
            return None, multiply(rows, *(ops.remote_load(table, i) for table in tables))

        sink = store(ops.scan(layer, None, np.arange(2))[1])
    with popxl.Session(ir, "cpu") as session:
        found = session.run()[sink]
    expected = np.stack([x @ popxl.dequantize(*each) for each in packed])
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()
    assert scratch_bytes(ir) < packed[0].scales.nbytes / 2


def test_one_offset_is_checked_once_for_each_range():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, i = load(np.int32(0))
        tables = [popxl.remote_buffer((2,), popxl.float32, entries) for entries in (3, 3, 2, 2)]
        for table in tables:
            ops.remote_store(table, i, ops.remote_load(table, i) + 1)
        sink = store(ops.concat([ops.remote_load(table, 1) for table in tables]))
    assert len(lower_roots(ir._program, Placement(1, 1))[None].fault_sites) == 2
    with popxl.Session(ir, "cpu") as session:
        assert session.run({stream: np.int32(1)})[sink].tolist() == [1] * 8
        with pytest.raises(popxl.errors.PopartRuntimeError, match="buffer 3 with its 2 entries"):
            session.run({stream: np.int32(2)})


@pytest.mark.parametrize("dtype", [BFLOAT16, long(np.float32)])
def test_a_scan_reads_its_stack_of_weights_in_place(dtype):
    w, x, ir = small_numbers((5, 400, 400), dtype), small_numbers((2, 400), dtype, 1), popxl.Ir()
    with ir.main_graph:
        rows = popxl.variable(x)
        sink = store(ops.scan(lambda x, w: (x, product(x, w)), rows, popxl.variable(w))[1])
    with popxl.Session(ir, "cpu") as session:
        np.testing.assert_array_equal(session.run()[sink], exact(x, w))
    assert scratch_bytes(ir) < w[0].nbytes / 2
