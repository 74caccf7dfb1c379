"""What would give a wrong result in silence raises, or does what its author meant."""

import operator

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError, PopartError, PopartRuntimeError
from popxl.ops import var_updates
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from tests.lowering.helpers import graph_of, here
from tests.programs import PLACEMENTS, load, run, store
from tests.values.helpers import gradients_of, long

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4) / 12

# Each takes `TABLE` and three indices, which must be below 4.
INDEXED = {
    "gather": lambda t, i: ops.gather(t, i, 1),
    "tied_gather": lambda t, i: ops.tied_gather(t.T, i),
    "groupedgather": lambda t, i: ops.groupedgather(t, i.reshape((3, 1)), 1, 3),
    "subscript": lambda t, i: t.T[i],
    "take_along_axis": lambda t, i: ops.take_along_axis(t, i.reshape((3, 1))),
    "scatter": lambda t, i: ops.scatter(t, i.reshape((3, 1)), t, 1),
    "scatter_reduce": lambda t, i: ops.scatter_reduce(t, i, "sum", axis_size=4),
    "sparse_accumulate_": lambda t, i: var_updates.sparse_accumulate_(t, t[:, :3], i, 1),
    "onehot": lambda t, i: ops.onehot(i, popxl.constant(4), t[0, :2], -1),
    "cross_entropy": ops.cross_entropy,
    "nll_loss": lambda t, i: ops.nll_loss(t, i, ignore_index=2),
    "nll_loss_with_softmax_grad": lambda t, i: ops.nll_loss_with_softmax_grad(t, i)[1],
    "dynamic_slice": lambda t, i: ops.dynamic_slice(t, i, [1], [1], True),
    "dynamic_update": lambda t, i: ops.dynamic_update(t, i, t[:, :1], [1], [1], True),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_raises_with_its_line(name):
    ir, line = popxl.Ir(), getattr(INDEXED[name], "__code__", None)
    with ir.main_graph, popxl.in_sequence():
        (table, t), (indices, i) = load(TABLE), load(np.zeros(3, np.int64))
        store(INDEXED[name](t, i))
        line = line.co_firstlineno if line.co_filename == __file__ else here(-1).split(":")[-1]
    with popxl.Session(ir) as session:
        for stray in (-1, 4, 2**32):
            with pytest.raises(ApplicationRuntimeError, match=f":{line}: .* the index {stray},"):
                session.run({table: TABLE, indices: np.int64([0, stray, 77])})
        session.run({table: TABLE, indices: np.int64([0, 3, 2])})


def test_a_window_that_overhangs_raises_and_writes_nothing():
    ir = popxl.Ir()
    with ir.main_graph:
        cache, (start, at) = popxl.variable([0, 0, 0]), load(np.uint32(0))
        ops.dynamic_update_(cache, at, popxl.constant([1, 2]), [0], [2], True)
    with popxl.Session(ir) as session:
        with pytest.raises(ApplicationRuntimeError, match="the index 2, .* window of length 2"):
            session.run({start: np.uint32(2)})
        session.run({start: np.uint32(1)})
        assert session.get_tensor_data(cache).tolist() == [0, 1, 2]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_index_is_checked_only_on_the_replicas_that_use_it(placement):
    def build(t, i, is_taken):
        sides = graph_of(ops.gather, t, i), graph_of(lambda t, i: t[0], t, i)
        return ops.conditional(is_taken, *sides, [t, i], [t, i])

    tables, indices = np.stack([TABLE] * 4), np.int32([1, -100, 2, 9])
    settings = {"replicas": 4, "placement": placement}
    (found,) = run(build, tables, indices, np.array([True, False] * 2), **settings)
    assert_array_equal(found, TABLE[[1, 0, 2, 0]])
    with pytest.raises(ApplicationRuntimeError, match="the index 9"):
        run(build, tables, indices, np.array([True, False, True, True]), **settings)


def test_a_negative_index_in_host_data_counts_from_the_end():
    keys = [0, -1], np.int8([[-3], [2]]), torch.tensor([-2]), range(-2, 1)
    results = run(lambda t: [t[key] for key in keys], TABLE)
    for found, key in zip(results, keys, strict=True):
        assert_array_equal(found, TABLE[np.asarray(key)])
    with pytest.raises(ApplicationRuntimeError, match="the index -4"):
        run(lambda t: t[[-4]], TABLE)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (2**32 + 5, None),
        (np.uint64([1, 2**32]), None),
        ([0, -1], popxl.uint32),
        (torch.tensor([128]), popxl.int8),
        (2**64, popxl.uint64),
        (2.0**63, popxl.int64),
        (np.float16([1, 0.5]), popxl.int32),
        (np.nan, popxl.int32),
        (-np.inf, popxl.int32),
        (70000, popxl.float16),
    ],
)
@pytest.mark.parametrize("make", [popxl.variable, popxl.constant])
def test_host_data_that_its_dtype_cannot_hold_is_refused(make, data, dtype):
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="cannot hold"):
        make(data, dtype)


def test_host_data_that_fits_is_converted():
    cases = [(2**31 - 1, None), (3.0, popxl.int8), (2**64 - 1, popxl.uint64), (True, popxl.uint8)]
    found = run(lambda: [popxl.variable(*case) + 0 for case in cases])
    assert [x.item() for x in found] == [data for data, _ in cases]


def test_inputs_and_writes_that_do_not_fit_are_refused_and_change_nothing():
    ir = popxl.Ir()
    with ir.main_graph:
        total, (stream, x) = popxl.variable(7), load(np.int32(0))
        total += x
        with pytest.raises(TypeError, match="holds 0.5"):
            ops.call(graph_of(ops.negate, x), 0.5)
    with popxl.Session(ir) as session:
        for downcast in (True, False):
            with pytest.raises(ValueError, match="holds 4294967301, which int32 cannot hold"):
                session.run({stream: 2**32 + 5}, downcast)
        for number in (2**31, 0.5):
            with pytest.raises(ValueError, match="cannot hold"):
                session.write_variable_data(total, number)
        assert session.get_tensor_data(total) == 7


def test_more_rows_than_transfers_are_refused():
    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph:
        stream, x = load(np.float32(0))
        store(x)
    with popxl.Session(ir) as session, pytest.raises(ValueError, match="has 4 rows, but .* 2"):
        session.run({stream: np.zeros(4, np.float32)})


@pytest.mark.parametrize("dtype", [popxl.float16, popxl.bfloat16])
@pytest.mark.parametrize(
    "count",
    [
        lambda m, step: var_updates.adam_updater(m, m, time_step=step, beta1=0.9, beta2=0.9),
        lambda m, step: var_updates.adamax_updater(m, m, time_step=step),
        lambda m, step: var_updates.accumulate_mean_(m, m + 1, step),
    ],
)
def test_a_step_counter_in_half_precision_is_refused(count, dtype):
    with pytest.raises(PopartError, match=f"counts steps, but adding 1 in {dtype.name} stops"):
        run(lambda m: count(m, popxl.variable(0, dtype)), TABLE)


def test_augmented_assignments_update_variables_and_references_only():
    def update(t: popxl.TensorByRef, copied):
        t *= 3
        t /= 2
        copied -= 1
        return copied

    def build(x):
        name = w = popxl.variable([5.0, 7.0])
        name -= x
        (lowered,) = ops.call(graph_of(update, w, x), w, x)
        other = x
        other *= 2
        return w, x, lowered, other

    assert_array_equal(run(build, np.float32([1, 3])), [[6, 6], [1, 3], [0, 2], [2, 6]])


def test_orderings_are_elementwise():
    orderings, x = (operator.lt, operator.le, operator.gt, operator.ge), np.int32([1, 2, 3])
    others = 2, 1.5, x[::-1].copy()

    def build(t):
        pairs = [(t, other) for other in others] + [(other, t) for other in others]
        return [f(*pair) for f in orderings for pair in [*pairs, (t, t[::-1])]]

    pairs = [(x, other) for other in others] + [(other, x) for other in others]
    expected = [f(*pair) for f in orderings for pair in [*pairs, (x, x[::-1])]]
    assert_array_equal(run(build, x), expected)


def test_only_a_tensor_that_is_no_condition_has_a_truth_value():
    with popxl.Ir().main_graph:
        assert popxl.variable([0.0]) and ops.init((0,), popxl.int32)
        for t in popxl.variable(1.0), popxl.variable([[1.0]]) > 2:
            with pytest.raises(ValueError, match="ops.conditional"):
                bool(t)


@pytest.mark.parametrize("pool", [ops.max_pool, ops.average_pool])
def test_a_short_padding_of_pooling_is_refused(pool):
    with popxl.Ir().main_graph, pytest.raises(PopartError, match="needs 4 entries"):
        pool(popxl.variable(np.zeros((1, 1, 8, 8))), (3, 3), padding=(1, 1))


def test_layer_norm_over_the_last_axis_is_pytorchs():
    arrays = [np.float32(np.random.default_rng(0).normal(size=s)) for s in [(2, 3, 5), 5, 5]]
    found = run(lambda *ts: ops.layer_norm(*ts, flatten=False), *arrays)
    x, weight, bias = map(torch.tensor, arrays)
    assert_allclose(found, torch.nn.functional.layer_norm(x, (5,), weight, bias), atol=1e-5)


def gathering(grad=None, group=None):
    def build(x, factors):
        def loss(x, factors):
            grouping = group and popxl.gir().replica_grouping_from_assignments(group)
            return ops.sum(replicated_all_gather(x, group=grouping, grad=grad) * factors)

        return gradients_of(loss, x, factors)[0]

    return build


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("group", [(0, 0, 1, 1), long((0, 1, 1, 0))])
def test_the_gradient_of_a_gather_raises_where_the_slice_would_be_wrong(placement, group):
    settings, x = {"replicas": 4, "placement": placement}, np.ones((4, 3000), np.float32)
    factors = np.float32(np.random.default_rng(0).normal(size=(2, 6000)))[list(group)]
    assert_array_equal(run(gathering(None, group), x, factors, **settings)[0], factors[0, :3000])
    factors[3, 17] += 1
    with pytest.raises(PopartRuntimeError, match='test_defaults.py.*`grad="sum"`'):
        run(gathering(None, group), x, factors, **settings)


@pytest.mark.parametrize("placement", ["spread", "folded"])
def test_gradients_that_are_provably_equal_are_not_compared(placement):
    def program(grad, is_shared):
        ir = popxl.Ir(2)
        with ir.main_graph, popxl.in_sequence():
            x, factors = load(np.ones(3, np.float32))[1], load(np.ones(6, np.float32))[1]
            store(gathering(grad)(x, replicated_all_reduce(factors) if is_shared else factors))
        return popxl.Session(ir, placement=placement).stablehlo()

    assert program(None, is_shared=True) == program("slice", is_shared=True)
    assert program(None, is_shared=False) != program("slice", is_shared=False)


DIFFERENCES = {
    "a - b": lambda a, b, minus: a - b,
    "a + -b": lambda a, b, minus: a + -b,
    "a + b * -1": lambda a, b, minus: a + (b * -1).T,
    "a + b / minus": lambda a, b, minus: a + b / minus,
    "-b += a": lambda a, b, minus: ops.add_(-b, a),
    "accumulate_": lambda a, b, minus: var_updates.accumulate_(a, b, -1.0),
    "accumulate_ by a tensor": lambda a, b, minus: var_updates.accumulate_(a, b, minus),
    "in a call": lambda a, b, minus: ops.call(graph_of(ops.add, a, b), a, -b)[0],
    "a product": lambda a, b, minus: ops.concat([a, b], 1) @ popxl.constant([[1.0], [-1.0]]),
}


def test_a_sum_over_replicas_is_not_split_over_a_difference():
    def build(x, y):
        one, minus = popxl.variable([[1.0]]), popxl.variable(-1.0)
        return [replicated_all_reduce(f(x @ one, y @ one, minus)) for f in DIFFERENCES.values()]

    x, y = np.float32([[1e8, 1], [1e8, 0]]).reshape(2, 2, 1, 1)
    found = run(build, x, y, replicas=2, placement="folded")
    assert dict(zip(DIFFERENCES, np.ravel(found)[::2], strict=True)) == dict.fromkeys(
        DIFFERENCES, 1
    )


@pytest.mark.parametrize(
    ("dtype", "terms"), [(np.float32, [2**24, 1, 1, 1]), (np.float16, [2**15, 2**-10, 0, 0])]
)
def test_a_sum_over_replicas_is_taken_in_the_type_that_was_asked_for(dtype, terms):
    def build(x):
        return replicated_all_reduce(
            ops.cast(x @ popxl.variable(np.ones((1, 1), dtype)), popxl.float64)
        )

    x = np.array(terms, dtype).reshape(4, 1, 1)
    assert run(build, x, replicas=4, placement="folded").flat[0] == sum(terms)
