import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popart
import popxl
from popxl import ops
from popxl.ops import collectives
from tests.lowering.helpers import graph_of, step_names
from tests.programs import load, run, store

PLACEMENTS = ["folded", *(pytest.param(p, marks=pytest.mark.long) for p in ("spread", "mixed"))]

TURNS = np.int32([3, 0, 1, 4])


def count_down(turns, body, *arguments, by_ref=()):
    """Run `body(left, *arguments)` `turns` times, and return the values that it carries."""
    graph = popxl.gir().create_empty_graph()
    with graph, popxl.in_sequence():
        popxl.graph_input((), popxl.bool)
        left = popxl.graph_input((), popxl.int32)
        inputs = [popxl.graph_input(**t.spec, by_ref=t in set(by_ref)) for t in arguments]
        carried = body(left, *inputs) or ()
        for t in (ops.greater(left, 1), left - 1, *carried):
            popxl.graph_output(t)
    return ops.repeat_while(graph, ops.greater(turns, 0), turns, *arguments)[2:]


@pytest.mark.long
@pytest.mark.parametrize(("start", "steps"), [(27, 111), (1, 0)])
def test_the_loop_ends_on_its_condition_and_may_never_run(start, steps):
    def collatz(go_on, n, steps):
        n = ops.where(ops.equal(n % 2, 0), n / 2, n * 3 + 1)
        return ops.greater(n, 1), n, steps + 1

    def build(n):
        go_on = ops.greater(n, 1)
        return ops.repeat_while(graph_of(collatz, go_on, n, n), go_on, n, n * 0)

    assert_array_equal(run(build, np.int32([start])), [[False], [1], [steps]])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_replica_that_has_finished_keeps_its_values(placement):
    def body(left, carried, both, cache, table, total):
        row = ops.cast(left, cache.dtype) + total
        ops.dynamic_update_(cache, ops.cast(left, popxl.uint8), row, [0], [1], True)
        ops.var_updates.sparse_accumulate_(table, row, left)
        ops.call(graph_of(add_one, ops.slice_(total, 0, 50)), ops.slice_(total, 0, 50))
        return carried * 2, both + 1

    def add_one(t: popxl.TensorByRef):
        t += 1

    def build(turns):
        cache, table = (ops.init((300, 100), popxl.float16) for _ in range(2))
        total, both = ops.init((100,), popxl.float16), turns * 0
        state = [both, cache, table, total]
        return [*count_down(turns, body, turns, *state, by_ref=state), *state]

    doubled, counted, both, cache, table, total = run(build, TURNS, replicas=4, placement=placement)
    assert_array_equal([doubled, counted], [TURNS * 2**TURNS, TURNS])
    assert_array_equal(both, np.maximum(TURNS - 1, 0))
    expected, first_half = np.zeros((4, 300, 100)), np.arange(100) < 50
    for replica, turns in enumerate(TURNS):
        for left in range(1, turns + 1):
            expected[replica, left] = left + (turns - left) * first_half
    assert_array_equal(cache, expected)
    assert_array_equal(table, expected)
    assert_array_equal(total, TURNS[:, None] * first_half)


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_replica_that_has_finished_has_no_effects(placement, capfd):
    seen = []

    def record(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        return x

    def body(left):
        loaded = popxl.custom_op(record)(ops.host_load(source))
        ops.print_tensor(loaded, "turn")
        ops.host_store(sink, loaded)
        ops.remote_store(buffer, left - 1, loaded)

    ir = popxl.Ir(4)
    ir.num_host_transfers = 5
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        buffer, (counts, turns) = popxl.remote_buffer((), popxl.int32, 4), load(TURNS[0])
        count_down(turns, body)
        after, last = store(ops.host_load(source)), store(ops.remote_load(buffer, 0))
    data = np.arange(1, 21, dtype=np.int32).reshape(5, 4)
    outputs = {stream: np.full((5, 4), -1, np.int32) for stream in (sink, after, last)}
    with popxl.Session(ir, placement=placement) as session:
        session.run_with_outputs({source: data, counts: np.tile(TURNS, (5, 1))}, outputs)

    is_run = np.arange(5)[:, None] < TURNS
    assert_array_equal(outputs[sink], np.where(is_run, data, -1))
    assert_array_equal(outputs[after][0], data[TURNS, range(4)])
    assert_array_equal(outputs[last][0], [9, 0, 3, 16])
    assert sorted(seen) == data[is_run].tolist()
    assert capfd.readouterr().err.count("turn") == TURNS.sum()


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_groups_may_stop_apart_but_not_their_members(placement):
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        (counts, turns), (values, x) = load(TURNS[0]), load(TURNS[0])
        pairs = ir.replica_grouping(stride=2, group_size=2)
        (y,) = count_down(
            turns, lambda _, x: [collectives.replicated_all_reduce(x, group=pairs)], x
        )
        result = store(y)
    with popxl.Session(ir, placement=placement) as session:
        outputs = session.run({counts: np.int32([1, 3, 1, 3]), values: np.int32([1, 2, 3, 4])})
        assert_array_equal(outputs[result], [4, 24, 4, 24])
        with pytest.raises(popart.exception, match=r"only 1 of the 2 replicas.*repeat_while"):
            session.run({counts: TURNS, values: TURNS})


@pytest.mark.parametrize(("replicas", "placement"), [(1, None), (2, "folded"), (2, "spread")])
def test_a_fault_ends_a_loop_that_would_go_on_for_ever(replicas, placement):
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = 3
    with ir.main_graph:
        source = popxl.h2d_stream((), popxl.bool)
        ops.repeat_while(graph_of(lambda _: ops.host_load(source), source.spec), True)
    with popxl.Session(ir, placement=placement) as session:
        data = np.ones(session._full_input_shape(()), bool)
        with pytest.raises(popart.exception, match="used more than 3 times"):
            session.run({source: data})
        data[2] = False
        session.run({source: data})


@pytest.mark.long
def test_the_floating_point_checks_name_the_iteration_and_spare_a_finished_replica():
    ir = popxl.Ir(2)
    ir.options.enableFloatingPointChecks = True
    with ir.main_graph:
        (counts, turns), (values, x) = load(TURNS[0]), load(np.float32(0))
        (y,) = count_down(turns, lambda _, x: [ops.sqrt(x) - 2], x)
        result = store(y)
    with popxl.Session(ir, placement="folded") as session:
        outputs = session.run({counts: [1, 2], values: [1.0, 36.0]})
        assert_array_equal(outputs[result], [-1, 0])
        with pytest.raises(
            popart.exception, match=r"(?s)`sqrt`.*replica 1.*iteration 3 of `repeat_w"
        ):
            session.run({counts: [1, 9], values: [1.0, 36.0]})


@pytest.mark.long
def test_weights_stay_shared_while_replicas_agree():
    def descend(go_on, w: popxl.TensorByRef, x):
        gradient = collectives.replicated_all_reduce(x.T @ (x @ w - 1))
        w += gradient * -0.02
        return ops.greater(ops.max(ops.abs(gradient)), 1e-4)

    x = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        w, (stream, batch) = popxl.variable(np.zeros((3, 1))), load(x[0])
        ops.repeat_while(graph_of(descend, popxl.constant(True), w, batch), True, w, batch)
    with popxl.Session(ir, placement="folded") as session:
        session.run({stream: x})
    solution = np.linalg.lstsq(x.reshape(24, 3), np.ones((24, 1)))[0]
    assert_allclose(session.get_tensor_data(w), solution, atol=1e-4)
    assert session.report().variable_bytes == 12 and "sum_of_results" in step_names(ir)


@pytest.mark.long
def test_replicas_round_alike_after_they_have_looped_apart():
    def nudge(_, t):
        ops.var_updates.accumulate_(t, popxl.constant(np.full(t.shape, 2.0**-8), t.dtype))

    ir = popxl.Ir(4)
    ir.options.enableStochasticRounding = True
    with ir.main_graph, popxl.in_sequence():
        inside, after = (popxl.variable(np.ones(20_000), popxl.bfloat16) for _ in range(2))
        counts, turns = load(TURNS[0])
        count_down(turns, nudge, inside, by_ref=[inside])
        nudge(None, after)
        streams = [store(ops.cast(t, popxl.float32)) for t in (inside, after)]
    results = []
    for placement in ("spread", "folded"):
        with popxl.Session(ir, weights_to_host_on_exit=False, placement=placement) as session:
            results.append([*map(session.run({counts: TURNS}).get, streams)])
    assert_array_equal(*results)
    steps, once = (np.array(results[0]) - 1) * 2**7
    assert_allclose([steps.mean(1), steps.var(1)], [TURNS / 2, TURNS / 4], atol=0.05)
    assert (once == once[0]).all()


def test_autodiff_refuses_to_pass_through_the_loop_but_can_use_its_results():
    def power(x, turns, detach):
        (y,) = count_down(turns, lambda _, y: [y * 2], x.detach() if detach else x)
        return x * y

    def build(x, turns):
        through = graph_of(power, x, turns, False)
        with pytest.raises(
            popart.exception, match=r"`repeat_while` at .* cannot be differentiated"
        ):
            popxl.transforms.autodiff(through, grads_required=through.inputs[:1])
        # The gradient of a `repeat` runs the inner loop again.
        inner = graph_of(power, x, turns, True)
        outer = graph_of(lambda x, turns: ops.repeat(inner, 1, x, turns), x, turns)
        info = popxl.transforms.autodiff(outer, grads_required=outer.inputs[:1])
        site = ops.call_with_info(outer, x, turns)
        return ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))[0]

    assert run(build, np.float32(3), np.int32(4)) == 3 * 2**4


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        (lambda x: x, [1.0], "first input .* must be one bool"),
        (lambda c: c, [[True, True]], "first input .* must be one bool"),
        (lambda c: None, [True], "first output .* is missing"),
        (lambda c, x: (x, c), [True, 1.0], "first output .* must be one bool"),
        (lambda c, x: (c, c), [True, 1.0], "carried to input 1"),
        (lambda c: (c, c), [True], "needs an input to be carried to"),
    ],
)
def test_a_graph_that_cannot_loop_is_refused(body, arguments, message):
    with popxl.Ir().main_graph:
        tensors = list(map(popxl.constant, arguments))
        with pytest.raises((popart.exception, ValueError), match=message):
            ops.repeat_while(graph_of(body, *tensors), *tensors)
