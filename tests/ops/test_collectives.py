"""Collectives across replicas, under every placement, and across the IPUs of one replica."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl.ops import collectives
from popxl.ops.collectives import (
    all_to_all,
    permute,
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
from tests.mixture_of_experts import check_against_torch
from tests.programs import PLACEMENTS, load, run, store

REPLICAS = 8  # "mixed" puts them on 2 devices.
GROUPINGS = {
    "all": [0] * 8,
    "alone": list(range(8)),
    "neighbours": [0, 0, 1, 1, 2, 2, 3, 3],
    "strided": [0, 1, 0, 1, 0, 1, 0, 1],
    "opposite": [0, 1, 2, 3, 0, 1, 2, 3],
    "arbitrary": [0, 1, 1, 1, 0, 0, 1, 0],
}
REDUCTIONS = {
    "add": lambda xs: xs.sum(0),
    "mean": lambda xs: xs.mean(0),
    "mul": lambda xs: xs.prod(0),
    "min": lambda xs: xs.min(0),
    "max": lambda xs: xs.max(0),
    "square_add": lambda xs: (xs * xs).sum(0),
    "and": lambda xs: xs.all(0),
    "or": lambda xs: xs.any(0),
}

each_placement = pytest.mark.parametrize("placement", PLACEMENTS)


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(1).choice([-2, -1, 1, 2, 3], (REPLICAS, *shape)).astype(dtype)


def piece(x, count, rank):
    padded = np.concatenate([x.ravel(), np.zeros(-x.size % count, x.dtype)])
    return padded.reshape(count, -1)[rank]


def check(placement, grouping, cases):
    """Each case is `(data, op, expected)`: `op(t, group)` against `expected(stack, rank)`."""
    assignment = np.array(GROUPINGS[grouping])

    def build(*ts):
        group = popxl.gir().replica_grouping_from_assignments(assignment.tolist())
        return [op(t, group) for t, (_, op, _) in zip(ts, cases, strict=True)]

    results = run(build, *(case[0] for case in cases), replicas=REPLICAS, placement=placement)
    for number, (result, (data, _, expected)) in enumerate(zip(results, cases, strict=True)):
        wanted = [
            expected(data[assignment == group], np.sum(assignment[:replica] == group))
            for replica, group in enumerate(assignment)
        ]
        assert_array_equal(result, np.array(wanted).astype(data.dtype), f"{number}", strict=True)


def all_reduce(data, op):
    return data, lambda t, g: replicated_all_reduce(t, op, g), lambda xs, i: REDUCTIONS[op](xs)


def reduce_scatter(data, op):
    return (
        data,
        lambda t, g: replicated_reduce_scatter(t, op, g),
        lambda xs, i: piece(REDUCTIONS[op](xs), len(xs), i),
    )


def gather(data, axis, output_shape, expected):
    return (
        data,
        lambda t, g: replicated_all_gather(t, axis, g, output_shape),
        lambda xs, i: expected(xs),
    )


def sharded_slice(data):
    return data, replica_sharded_slice, lambda xs, i: piece(xs[i], len(xs), i)


def exchanged(xs, rank, split, concat):
    return np.concatenate([np.split(x, len(xs), split)[rank] for x in xs], concat)


def exchange(data, split, concat):
    return (
        data,
        lambda t, g: all_to_all(t, split, concat, g),
        lambda xs, i: exchanged(xs, i, split, concat),
    )


def ring(n):
    return [(i, (i + 1) % n) for i in range(n)]


def shuffle(n):
    return list(enumerate(np.random.default_rng(n).permutation(n)))


def arriving(xs, rank, pairs):
    return next((xs[source] for source, to in pairs if to == rank), np.zeros_like(xs[0]))


def permutation(data, pairs_for):
    return (
        data,
        lambda t, g: permute(t, pairs_for(g.group_size), g),
        lambda xs, i: arriving(xs, i, pairs_for(len(xs))),
    )


def counting(*shape):
    return np.arange(REPLICAS * np.prod(shape), dtype=np.float32).reshape(REPLICAS, *shape)


@pytest.mark.long
@pytest.mark.parametrize("placement", [*PLACEMENTS, 4])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_exchanges_and_permutations_over_every_kind_of_grouping(placement, grouping):
    def shared(case):
        """Its operand is a mean, which the fold holds once for each pair of replicas."""
        data, op, expected = case

        def after_a_mean(t, group):
            return op(replicated_all_reduce(t, "mean", t.ir.replica_grouping(1, 2)), group)

        return np.repeat(data[::2], 2, 0), after_a_mean, expected

    x = counting(8, 3, 16)
    cases = [exchange(x, *axes) for axes in ((0, 0), (0, 1), (-1, 0))]
    cases += [permutation(x, pairs) for pairs in (ring, shuffle, lambda n: ring(n)[:-1])]
    cases += [shared(exchange(x, 0, 1)), shared(permutation(x, ring))]
    check(placement, grouping, cases)


@pytest.mark.long
@pytest.mark.parametrize("placement", [1, 2, 3, 4])
def test_exchanges_and_permutations_of_twelve_replicas(placement):
    """Groups of 3 and of 4 neighbours straddle the devices, and do not nest."""
    x = np.arange(12 * 12 * 400).reshape(12, 12, 400).astype(popxl.bfloat16.as_numpy())
    layouts = [(1, 3), (1, 4), (2, 6), (1, 12)]

    def build(t):
        groups = [popxl.gir().replica_grouping(*layout) for layout in layouts]
        return [
            y
            for g in groups
            for y in (all_to_all(t, 0, 1, g), permute(t, shuffle(g.group_size), g))
        ]

    results = iter(run(build, x, replicas=12, placement=placement))
    for stride, size in layouts:
        exchanges, permutations = next(results), next(results)
        for replica in range(12):
            rank = replica // stride % size
            members = x[replica - rank * stride :: stride][:size]
            assert_array_equal(exchanges[replica], exchanged(members, rank, 0, 1))
            assert_array_equal(permutations[replica], arriving(members, rank, shuffle(size)))


@pytest.mark.parametrize(
    "placement", ["mixed", *(pytest.param(p, marks=pytest.mark.long) for p in PLACEMENTS[:2])]
)
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (lambda t, g: all_to_all(t, 0, 0, g), [[0, 4], [1, 5]]),
        (lambda t, g: permute(t, ring(2), g), [[4, 5], [0, 1]]),
    ],
)
def test_a_group_may_exchange_in_a_branch_that_another_skips(placement, op, expected):
    ir, x = popxl.Ir(4), np.arange(8, dtype=np.int32).reshape(4, 2)
    with ir.main_graph:
        (flags, flag), (data, t) = load(np.True_), load(x[0])
        sides = ir.create_graph(op, t, ir.replica_grouping(2)), ir.create_graph(ops.negate, t)
        result = store(ops.conditional(flag, *sides, [t], [t])[0])
    with popxl.Session(ir, placement=placement) as session:
        y = session.run({flags: [True, False, True, False], data: x})[result]
        assert (y[::2].tolist(), y[1::2].tolist()) == (expected, (-x[1::2]).tolist())
        with pytest.raises(PopartError, match="`(all_to_all|permute)` at .*test_collectives"):
            session.run({flags: [True, True, False, True], data: x})


@pytest.mark.long
@each_placement
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_every_collective_over_every_kind_of_grouping(placement, grouping):
    def in_place(t, group):
        replicated_all_reduce_(t, "max", group)
        return t

    def shard_and_gather(t, group):
        return replicated_all_gather(replicated_reduce_scatter(t, "add", group, True), group=group)

    x = numbers(2, 3)
    cases = [all_reduce(x > 0 if op in ("and", "or") else x, op) for op in REDUCTIONS]
    cases += [
        reduce_scatter(numbers(5), "add"),
        reduce_scatter(x, "min"),
        gather(x, 0, "auto", np.concatenate),
        sharded_slice(x),
        (x, in_place, lambda xs, i: xs.max(0)),
        (x, shard_and_gather, lambda xs, i: xs.sum(0)),
        (
            numbers(16),
            lambda t, g: replicated_slice(t, 0, g),
            lambda xs, i: piece(xs[i], len(xs), i),
        ),
    ]
    check(placement, grouping, cases)


@pytest.mark.long
@each_placement
def test_reductions_keep_every_dtype(placement):
    cases = [all_reduce(numbers(2) > 0, op) for op in ("add", "mul", "min", "max", "square_add")]
    cases += [reduce_scatter(numbers(5) > 0, op) for op in ("add", "and")]
    cases += [all_reduce(numbers(2, dtype=np.int32), op) for op in ("mean", "mul", "and")]
    cases += [all_reduce(numbers(2, dtype=np.int8) * 40, op) for op in ("add", "mean")]
    cases += [all_reduce(numbers(2, dtype=np.int8).view(np.uint8), op) for op in ("mean", "max")]
    cases += [reduce_scatter(numbers(5, dtype=np.int64) + 2**40, "add")]
    cases += [all_reduce(numbers(2, dtype=np.float64) + 2**-40, "mean")]
    cases += [reduce_scatter(numbers(5, dtype=np.float16), op) for op in ("mean", "square_add")]
    cases += [all_reduce(numbers(2, dtype=np.complex64) + 1j, op) for op in ("mean", "mul")]
    cases += [reduce_scatter(numbers(5, dtype=np.complex128) + 1j, "add")]
    check(placement, "strided", cases)


@each_placement
def test_half_precision_is_rounded_once_and_nan_is_kept(placement):
    halves = np.array([[2048, 60000]] + [[1, 60000]] * 7, np.float16)
    with_nan = np.where(np.eye(REPLICAS, dtype=bool), np.float32("nan"), numbers(REPLICAS))
    cases = [(halves, all_reduce(halves, "mean")[1], lambda xs, i: xs.mean(0, np.float64))]
    check(placement, "all", [*cases, all_reduce(with_nan, "max"), all_reduce(with_nan, "min")])


@each_placement
@pytest.mark.parametrize("grouping", ["strided", "arbitrary"])
def test_gathers_and_slices_move_the_bits_of_every_dtype(placement, grouping):
    codes = np.arange(256, dtype=np.uint8).reshape(REPLICAS, 32)[:, :-1].copy()
    arrays = [codes.view(dtype.as_numpy()) for dtype in (popxl.float8_143, popxl.float8_152)]
    arrays += [
        numbers(3) > 0,
        numbers(3, dtype=np.int64) << 40,
        numbers(3, dtype=np.complex64) * 1j,
    ]
    cases = [gather(x, 0, "concat", np.concatenate) for x in arrays]
    check(placement, grouping, cases + [sharded_slice(x) for x in arrays])


@pytest.mark.long
@each_placement
def test_exchanges_and_permutations_move_the_bits_of_every_dtype(placement):
    codes, x = np.arange(256, dtype=np.uint8).reshape(REPLICAS, 32), counting(4)
    arrays = [codes.view(popxl.float8_143.as_numpy()), x % 3 > 0, x.astype(np.int64) << 40]
    arrays += [x.astype(np.float16), x * np.complex64(1j), numbers(4, 0), numbers(0)]
    cases = [case for x in arrays for case in (exchange(x, 0, 0), permutation(x, ring))]
    cases += [permutation(numbers(), ring), permutation(x, lambda n: [])]
    check(placement, "strided", [*cases, permutation(arrays[0], lambda n: [(0, 3)])])


@each_placement
def test_axes_and_shapes(placement):
    def sliced(shape, axis, expected):
        return (
            numbers(*shape),
            lambda t, g: replicated_slice(t, axis, g),
            lambda xs, i: expected(xs[i], i),
        )

    x = numbers(2, 3)
    cases = [
        gather(x, 1, "concat", lambda xs: np.concatenate(xs, 1)),
        gather(x, -1, "concat", lambda xs: np.concatenate(xs, 1)),
        gather(x, 0, "new_axis", np.stack),
        gather(x, 1, "new_axis", lambda xs: np.stack(xs, 1)),
        gather(x, -1, "new_axis", lambda xs: np.stack(xs, 2)),
        gather(x, 1, "meta_shape", np.ravel),
        gather(numbers(), 0, "auto", np.stack),
        gather(numbers(0), 0, "auto", np.concatenate),
        all_reduce(numbers(0), "add"),
        reduce_scatter(numbers(), "add"),
        (numbers(0), lambda t, g: replicated_reduce_scatter(t, group=g), lambda xs, i: xs[i]),
        sliced((4, 3), 0, lambda x, i: x[i]),
        sliced((2, 3, 4, 5), 2, lambda x, i: x[:, :, i]),
        sliced((3, 8), -1, lambda x, i: x[:, 2 * i : 2 * i + 2]),
    ]
    check(placement, "strided", cases)


def test_with_one_replica_nothing_is_exchanged():
    def build(t):
        gathered = replicated_all_gather(t, output_shape="new_axis")
        moved = all_to_all(t, 0, 1), permute(t, [(0, 0)])
        return (
            replicated_all_reduce(t, "square_add"),
            replicated_reduce_scatter(t),
            gathered,
            *moved,
        )

    results = run(build, np.array([[1, 2]], np.int32))
    assert [result.tolist() for result in results] == [
        [[1, 4]],
        [1, 2],
        [[[1, 2]]],
        *[[[1, 2]]] * 2,
    ]


@each_placement
def test_a_value_that_all_replicas_share_is_still_reduced(placement):
    def build(t):
        shared = popxl.variable(3)
        return [replicated_all_reduce(shared, op) for op in ("add", "mul", "mean", "square_add")]

    results = run(build, np.zeros(6, np.int32), replicas=6, placement=placement)
    assert [set(result) for result in results] == [{18}, {729}, {3}, {54}]


def test_meta_shapes():
    with popxl.Ir(4).main_graph:
        t = ops.init((2, 3), popxl.float32)
        shard = replica_sharded_slice(t)
        results = [
            shard,
            replicated_all_reduce(shard),
            replicated_reduce_scatter(t, configure_output_for_replicated_tensor_sharding=True),
            replicated_reduce_scatter(t),
            replicated_all_gather(shard),
            replicated_all_gather(shard, output_shape="concat"),
        ]
    assert [(t.shape, t.meta_shape) for t in results] == [
        *[((2,), (2, 3))] * 3,
        ((2,), ()),
        ((2, 3), ()),
        ((8,), ()),
    ]


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (ValueError, "'local'", lambda t: replicated_all_reduce(t, "local")),
        (ValueError, "'sum'", lambda t: replicated_reduce_scatter(t, "sum")),
        (TypeError, "`group`", lambda t: replicated_all_reduce(t, group=collectives.CommGroup())),
        (ValueError, "`output_shape`", lambda t: replicated_all_gather(t, output_shape="flat")),
        (ValueError, "`axis` must be an int", lambda t: replicated_all_gather(t, 0.0)),
        (ValueError, "out of range", lambda t: replicated_all_gather(t, 2)),
        (ValueError, "out of range", lambda t: replicated_slice(t, -3)),
        (ValueError, "2 equal blocks", lambda t: replicated_slice(t, 1)),
        (ValueError, "2 equal blocks", lambda t: all_to_all(t, 1, 0)),
        (ValueError, "out of range", lambda t: all_to_all(t, 0, 2)),
        (TypeError, "`split_axis`", lambda t: all_to_all(t, None, 0)),
        (TypeError, "pairs of ints", lambda t: permute(t, [1, 0])),
        (TypeError, "pairs of ints", lambda t: permute(t, [(0, 1, 2)])),
        (ValueError, "destination 2, but the ranks", lambda t: permute(t, [(0, 2)])),
        (ValueError, "source -1, but the ranks", lambda t: permute(t, [(-1, 0)])),
        (ValueError, "source 0 twice", lambda t: permute(t, [(0, 0), (0, 1)])),
        (ValueError, "destination 1 twice", lambda t: permute(t, [(0, 1), (1, 1)])),
        (ValueError, "'local'", lambda t: collectives.all_reduce([t], op="local")),
        (ValueError, "2 entries", lambda t: collectives.all_reduce([t], [0, 1])),
        (ValueError, "specify `ipus`", lambda t: collectives.all_reduce([popxl.variable(1.0)])),
        (PopartError, "empty", lambda t: collectives.all_reduce([])),
        (PopartError, "same shape", lambda t: collectives.all_reduce([t, t.T])),
    ],
)
def test_bad_arguments(error, message, build):
    with popxl.Ir(2).main_graph, pytest.raises(error, match=message):
        build(ops.init((2, 3), popxl.float32))


def gradients(function, ts, incoming):
    graph = popxl.gir().create_graph(function, *ts)
    site = ops.call_with_info(graph, *ts)
    backward = popxl.transforms.autodiff(graph)
    return ops.call(backward.graph, *incoming, inputs_dict=backward.inputs_dict(site))


@each_placement
@pytest.mark.parametrize("grouping", ["strided", "arbitrary"])
def test_gradients(placement, grouping):
    def case(op, shape, result_shape, expected, meta_shape=None):
        def gradient(incoming, group):
            t = ops.init(shape, incoming.dtype, meta_shape=meta_shape)
            result = op(t, group)
            incoming = ops.init(result.shape, t.dtype, meta_shape=result.meta_shape) + incoming
            return gradients(lambda t: op(t, group), [t], [incoming])[0]

        return numbers(*result_shape), gradient, expected

    def scattering(op):
        return lambda t, g: replicated_reduce_scatter(t, op, g, op == "add")

    def exchanged_back(gs, i):
        return gs[:, 0, 3 * i : 3 * i + 3]

    def permuted_back(gs, i):
        return [gs[3], 0 * gs[0], 0 * gs[0], gs[1]][i]

    def gathering(axis, output_shape, grad="slice"):
        return lambda t, g: replicated_all_gather(t, axis, g, output_shape, grad=grad)

    cases = [
        case(lambda t, g: replicated_all_reduce(t, "add", g), (3,), (3,), lambda gs, i: gs.sum(0)),
        case(
            lambda t, g: replicated_all_reduce(t, "mean", g), (3,), (3,), lambda gs, i: gs.mean(0)
        ),
        case(gathering(1, "concat"), (3, 1), (3, 4), lambda gs, i: gs[i][:, i : i + 1]),
        case(gathering(1, "new_axis"), (3, 2), (3, 4, 2), lambda gs, i: gs[i][:, i]),
        case(gathering(0, "auto"), (2,), (2, 3), lambda gs, i: piece(gs[i], 4, i), (2, 3)),
        case(gathering(1, "new_axis", "sum"), (3, 2), (3, 4, 2), lambda gs, i: gs.sum(0)[:, i]),
        case(
            gathering(0, "auto", "sum"), (2,), (2, 3), lambda gs, i: piece(gs.sum(0), 4, i), (2, 3)
        ),
        case(gathering(0, "auto"), (), (4,), lambda gs, i: gs[i][i]),
        case(lambda t, g: replicated_slice(t, 1, g), (3, 4), (3,), lambda gs, i: gs.T),
        case(lambda t, g: replicated_slice(t, 1, g), (3, 8), (3, 2), lambda gs, i: np.hstack(gs)),
        case(replica_sharded_slice, (2, 3), (2,), lambda gs, i: gs[:3].reshape(2, 3)),
        case(scattering("add"), (2, 3), (2,), lambda gs, i: gs[:3].reshape(2, 3)),
        case(scattering("mean"), (5,), (2,), lambda gs, i: gs.ravel()[:5] / 4),
        case(lambda t, g: all_to_all(t, 0, 1, g), (4, 3), (1, 12), exchanged_back),
        case(lambda t, g: permute(t, [(0, 3), (3, 1)], g), (3,), (3,), permuted_back),
    ]
    check(placement, grouping, cases)


@pytest.mark.long
@each_placement
@pytest.mark.parametrize("grouping", ["all", "strided", "arbitrary"])
def test_a_mixture_of_experts_has_the_gradients_of_pytorch(placement, grouping):
    ir = popxl.Ir(REPLICAS)
    check_against_torch(ir, ir.replica_grouping_from_assignments(GROUPINGS[grouping]), placement)


@pytest.mark.parametrize(
    "op",
    [
        lambda t: replicated_reduce_scatter(t, "mul"),
        lambda t: replicated_all_reduce(t, "max"),
        lambda t: collectives.all_reduce([t], [0], "mean"),
    ],
)
def test_what_has_no_gradient_says_so(op):
    ir = popxl.Ir(2)
    graph = ir.create_graph(op, popxl.TensorSpec((2,), popxl.float32))
    with pytest.raises(PopartError, match="gradient"):
        popxl.transforms.autodiff(graph)


@pytest.mark.parametrize(
    ("op", "outputs", "grads"),
    [
        (collectives.all_reduce, [3, 3], [30, 30]),
        (collectives.all_reduce_identical_inputs, [1, 2], [30, 30]),
        (collectives.all_reduce_identical_grad_inputs, [3, 3], [10, 20]),
    ],
)
def test_collectives_across_ipus(op, outputs, grads):
    def build(*ts):
        results = op(ts, [3, 1])
        assert [t.ipu for t in results] == [3, 1]
        incoming = [popxl.constant(10.0), popxl.constant(20.0)]
        return [*results, *gradients(lambda *ts: op(ts, [0, 0]), ts, incoming)]

    assert run(build, np.float32(1), np.float32(2)) == outputs + grads


@pytest.mark.parametrize(
    "data",
    [
        np.array([[1, -2], [3, 4]], np.float32),
        np.array([[100, -7], [120, 0]], np.int8),
        np.array([[True, False], [True, True]]),
        np.array([[60000, 1], [60000, 2]], np.float16),
    ],
)
def test_ipus_reduce_as_replicas_do(data):
    def across_ipus(*ts):
        return [collectives.all_reduce(ts, op=op)[1] for op in REDUCTIONS]

    def across_replicas(t):
        return [replicated_all_reduce(t, op) for op in REDUCTIONS]

    expected = [result[0] for result in run(across_replicas, data, replicas=2)]
    assert_array_equal(run(across_ipus, *data), expected, strict=True)


def test_results_are_named_after_their_operand():
    suffixes = {
        ops.collectives.replicated_all_reduce: "_all_reduce",
        ops.collectives.replicated_all_reduce_: "_all_reduce",
        ops.collectives.replicated_reduce_scatter: "_reduce_scattered",
        ops.collectives.replicated_all_gather: "_all_gathered",
        ops.collectives.replica_sharded_slice: "_sharded_slice",
        ops.collectives.replicated_slice: "_replicated_slice",
    }
    for collective, suffix in suffixes.items():
        with popxl.Ir(2).main_graph:
            assert collective(popxl.variable([1.0, 2.0], name="fc.bias")).name == f"fc.bias{suffix}"
