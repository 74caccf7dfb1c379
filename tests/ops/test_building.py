"""What the ops add to a graph: tensors, names and places."""

import importlib

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import utils, var_updates


@pytest.fixture
def graph():
    with popxl.Ir().main_graph as main:
        yield main


@pytest.fixture
def x(graph):
    return popxl.variable(np.ones((2, 2), np.float32), name="x")


def on_ipu(ipu, t):
    with popxl.ipu(ipu):
        return ops.identity(t)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda x: ops.median(x), 2),
        (lambda x: ops.cumsum(x), 2),
        (lambda x: ops.pow(x, 2), 2),
        (lambda x: ops.logical_and(x, x), 3),
        (lambda x: ops.where(x, x, x), 2),
        (lambda x: ops.log2(x), 4),
        (lambda x: ops.isfinite(x), 5),
        (lambda x: ops.squeeze(x), 1),
        (lambda x: ops.clip(x, 0, 1), 1),
        (lambda x: ops.scaled_add(x, x, 2, 3), 1),
        (lambda x: var_updates.accumulate_(x, x, 0.5), 1),
        (lambda x: var_updates.accumulate_mean_(x, x, 2), 2),
        (lambda x: var_updates.adam_updater(x, x, x, x, 0.1, 0.9, 0.99), 1),
    ],
)
def test_number_of_tensors_added(graph, x, build, count):
    build(x)
    assert len(graph.tensors) == 1 + count


@pytest.mark.parametrize("op", [ops.slice, ops.slice_])
def test_slice_without_bounds_is_its_operand(graph, x, op):
    assert op(x) is x
    assert op(x, axis=0) is x
    assert graph.tensors == (x,)


def test_names(x):
    scale = popxl.constant(0)
    encoded = ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_152)
    assert ops.identity(x).name == "identity_x"
    assert ops.rename(x, "y").name == "y"
    assert ops.cast(x, popxl.int32).name == "x_int32"
    assert encoded.name == "x_float8_152"
    assert ops.pow2scale_cast_from_fp8(encoded, scale, popxl.half).name == "x_float8_152_float16"


def test_containers(x):
    assert type(ops.split(x, 2)) is list
    assert type(ops.topk(x, 1, 0, True, True)) is tuple
    assert ops.concat(x for _ in range(3)).shape == (6, 2)


def test_subsample_leaves_the_callers_list_alone(x):
    strides = [2]
    assert ops.subsample(x, strides).shape == (1, 2)
    assert strides == [2]


def test_elementwise_results_of_a_shard_are_shards(graph):
    shard = ops.init((2,), popxl.float32, meta_shape=(2, 2))
    results = [
        ops.cast(shard, popxl.float16),
        ops.sqrt(shard) / 2,
        ops.scaled_add(shard, shard),
        var_updates.adam_updater(shard, shard),
        var_updates.accumulate_(shard, shard),
    ]
    assert {t.meta_shape for t in results} == {(2, 2)}


def test_ipu_copy_moves_its_result(x):
    y = on_ipu(1, x)
    moved = ops.ipu_copy(y, 2)
    assert (y.ipu, moved.ipu) == (1, 2)
    with pytest.raises(ValueError, match="IPUs"):
        ops.add(y, moved)


def test_ipu_copy_needs_a_source_that_it_cannot_infer(x):
    for t in (popxl.variable(1), on_ipu(None, x)):
        with pytest.raises(ValueError, match="Could not infer the ipu.*Please specify `source`"):
            ops.ipu_copy(t, 1)
    fresh = popxl.variable(1)
    assert ops.ipu_copy(fresh, 1, source=3).ipu == 1
    assert fresh.ipu == 3


def test_io_tile_copy_goes_to_the_other_tile_set_of_the_same_ipu(x):
    there = ops.io_tile_copy(on_ipu(2, x))
    with popxl.io_tiles():
        back = ops.io_tile_copy(there)
        unplaced = ops.io_tile_copy(popxl.variable(1))
    assert [(t.ipu, t.tile_set) for t in (there, back, unplaced)] == [
        (2, "io"),
        (2, "compute"),
        (0, "io"),
    ]


def test_ops_that_are_exempt_from_the_check_of_places(x):
    here, scale = on_ipu(0, x), on_ipu(1, popxl.constant(0))
    norm = on_ipu(1, popxl.constant(1.0))
    encoded = ops.pow2scale_cast_to_fp8(here, scale, popxl.float8_143)
    assert ops.matmul_pow2scaled(encoded, encoded, scale).ipu == 0
    assert var_updates.adam_var_update(here, here, norm, norm, 0.1).ipu == 0
    with pytest.raises(ValueError, match="IPUs"):
        var_updates.accumulate_(here, here, norm)


def test_a_transfer_on_the_io_tiles_takes_an_offset_from_the_compute_tiles(graph):
    buffer, offset = popxl.remote_buffer((2,), popxl.float32, 3), popxl.variable(0) + 1
    with popxl.transforms.io_tile_exchange():
        loaded = ops.remote_load(buffer, offset)
    with popxl.io_tiles():
        reloaded = ops.remote_load_(buffer, offset, loaded)
        ops.remote_store(buffer, offset, reloaded)
    assert (offset.tile_set, loaded.tile_set, reloaded.tile_set) == ("compute", "io", "io")


def test_the_results_of_a_call_are_where_the_callee_put_them(graph, x):
    def spread(t):
        return ops.io_tile_copy(on_ipu(0, t)), ops.ipu_copy(t, 2), ops.identity(t)

    inner = graph.ir.create_graph(spread, x)
    outer = graph.ir.create_graph(lambda t: ops.call(inner, t), x)
    with popxl.ipu(1):
        results = ops.call(outer, x)
    assert [(t.ipu, t.tile_set) for t in results] == [(0, "io"), (2, "compute"), (1, "compute")]
    assert ops.io_tile_copy(results[0]).tile_set == "compute"


@pytest.mark.parametrize("op", [ops.logical_and, ops.logical_or, lambda a, b: ops.where(a, b, b)])
def test_places_are_checked_before_the_cast_to_bool(x, op):
    numbers, flags = on_ipu(1, x), on_ipu(1, popxl.variable(True))
    assert op(numbers, flags).shape == (2, 2)
    with pytest.raises(ValueError, match="IPUs"):
        op(numbers, on_ipu(2, x))


def test_an_array_of_one_element_is_a_number_and_a_longer_one_is_not(x):
    assert ops.scaled_add(x, x, np.array(2), np.array([3.0])).shape == (2, 2)
    with pytest.raises(TypeError, match="`b` must be a real number"):
        ops.scaled_add(x, x, b=np.ones(2))


def test_a_tensor_is_not_host_data(x):
    with pytest.raises(TypeError, match="not numeric host data"):
        popxl.constant(x)


@pytest.mark.parametrize("name", ["call", "conv", "matmul", "slice"])
def test_a_function_has_a_module_of_its_name(name):
    assert getattr(importlib.import_module(f"popxl.ops.{name}"), name) is getattr(ops, name)


def test_remote_code_load_adds_an_op_without_tensors(graph):
    added = []
    graph.register_op_created_hook(added.append)
    assert ops.remote_code_load(graph.ir.create_empty_graph(), "executable") is None
    assert (len(added), graph.tensors) == (1, ())


def test_check_in_graph(graph, x):
    utils.check_in_graph(graph, x=x)
    with pytest.raises(TypeError, match="bias"):
        utils.check_in_graph(graph, bias=1)
    with pytest.raises(ValueError, match="bias"):
        utils.check_in_graph(graph.ir.create_empty_graph(), bias=x)
    with pytest.raises(Exception, match="by keyword"):
        utils.check_in_graph(graph, x)


def test_check_tensor_ipu_and_tile_set(x):
    first = on_ipu(1, x)
    check = utils.check_tensor_ipu_and_tile_set
    check(unplaced=popxl.variable(1), first=first, second=first)
    with pytest.raises(ValueError, match="`first`.*`second`.*tile sets"):
        check(first=first, second=ops.io_tile_copy(first))
    with pytest.raises(ValueError, match="`first`.*`second`.*IPUs"):
        check(first=first, second=ops.io_tile_copy(on_ipu(2, x)))
    with pytest.raises(Exception, match="by keyword"):
        check(first)


def test_small_helpers(x):
    assert utils.cast_if_needed(x, popxl.float32) is x
    assert utils.cast_if_needed(x, popxl.int8).dtype is popxl.int8
    assert [utils.handle_negative_axis(x, axis) for axis in (-1, 5, -4)] == [1, 5, -2]
    for convert, given, expected in [
        (utils.convert_optional_float, np.float16(1), 1.0),
        (utils.convert_optional_int, np.int8(1), 1),
        (utils.convert_optional_dtype, np.int8, popxl.int8),
        (utils.convert_optional_int64_list, np.arange(2), (0, 1)),
    ]:
        assert repr(convert(given)) == repr(expected)
        assert convert(None) is None
