"""Programs that are wide, deep or long."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.core.call_graph import MAX_NESTING
from popxl.errors import PopartError
from popxl.ops.collectives import replicated_all_gather, replicated_all_reduce
from tests.lowering.helpers import computation, graph_of, lowered
from tests.programs import run, store


@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_256_replicas(placement):
    def build(x):
        pairs = popxl.gir().replica_grouping(stride=128, group_size=2)
        return replicated_all_reduce(x), replicated_all_gather(x, group=pairs)

    data = np.arange(256, dtype=np.int32)
    total, gathered = run(build, data, replicas=256, placement=placement)
    assert_array_equal(total, [data.sum()] * 256)
    assert_array_equal(gathered, np.stack([data % 128, data % 128 + 128], 1))


def in_a_call(graph, x):
    return ops.call(graph, x)[0]


def in_a_loop(graph, x):
    return ops.repeat(graph, 2, x)[0]


def in_a_branch(graph, x):
    return ops.conditional(ops.greater(x, x - 1), graph, graph_of(lambda x: x, x), [x], [x])[0]


def nested(site, depth, x):
    graph = graph_of(lambda x: replicated_all_reduce(x) + 1, x)
    for _ in range(depth - 1):
        graph = graph_of(lambda x, inner=graph: site(inner, x), x)
    return site(graph, x)


@pytest.mark.long
@pytest.mark.parametrize(("site", "placement"), [(in_a_call, "spread"), (in_a_branch, "folded")])
def test_graphs_nest_up_to_the_limit(site, placement):
    data = np.array([1, 2], np.int32)
    result = run(lambda x: nested(site, MAX_NESTING, x), data, replicas=2, placement=placement)
    assert_array_equal(result, [4, 4])


@pytest.mark.long
def test_loops_nested_up_to_the_limit_compile():
    ir = popxl.Ir()
    with ir.main_graph:
        store(nested(in_a_loop, MAX_NESTING, popxl.variable(0)))
    popxl.Session(ir)  # A run would take 2**MAX_NESTING steps.


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 1200])
def test_deeper_nesting_is_refused(depth):
    with pytest.raises(PopartError, match=f"nest more than {MAX_NESTING} deep"):
        run(lambda x: nested(in_a_call, depth, x), np.int32(0))


def test_recursion_is_refused():
    ir = popxl.Ir()
    ping, pong = ir.create_empty_graph("ping"), ir.create_empty_graph("pong")
    for caller, callee in (ir.main_graph, ping), (ping, pong), (pong, ping):
        with caller:
            ops.call(callee)
    with pytest.raises(PopartError, match="Recursion .* 'ping.*' calls itself through `call` at"):
        popxl.Session(ir)


def chain_of_views(x, length):
    view = x
    for _ in range(length):
        view = ops.transpose_(view)
    store(ops.relu_(view))


def chain_of_views_of_a_constant(x, length):
    chain_of_views(popxl.constant([1.0, 2.0]), length)


def chain_of_views_that_repeat(x, length):
    chain_of_views(ops.concat_([x, x]), length)


def chain_of_writers(x, length):
    for _ in range(length):
        x = ops.relu_(x)


def chain_of_views_and_writers(x, length):
    for _ in range(length // 2):
        x = ops.relu_(ops.slice_(x, step=-1))


def sequence_of_writers_and_readers(x, length):
    with popxl.in_sequence():
        for _ in range(length // 2):
            ops.add_(x, -x)


def unordered_readers_of_a_chain_of_views(x, length):
    ops.relu_(ops.slice_(x, 0, 1))
    view = ops.slice_(x, 1, 2)
    for _ in range(length // 2):
        view = ops.transpose_(view)
        ops.negate(view)


def chain(build, length):
    ir = popxl.Ir()
    with ir.main_graph:
        build(popxl.variable([1.0, 2.0]), length)
    return ir


def calls_to_lower(ir):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        lowered(ir)
    finally:
        sys.setprofile(previous)
    return calls


@pytest.mark.parametrize(
    "build",
    [
        chain_of_views,
        chain_of_views_of_a_constant,
        chain_of_views_that_repeat,
        chain_of_writers,
        chain_of_views_and_writers,
        sequence_of_writers_and_readers,
        unordered_readers_of_a_chain_of_views,
    ],
)
def test_ten_times_the_chain_takes_about_ten_times_the_work(build):
    assert calls_to_lower(chain(build, 500)) < 11 * calls_to_lower(chain(build, 50))


@pytest.mark.long
@pytest.mark.parametrize("build", [chain_of_views, chain_of_writers])
def test_a_very_long_chain_hits_no_recursion_limit(build):
    assert len(lowered(chain(build, 20_000)).function.steps[-1].functions[0].steps) >= 20_000


def test_a_callee_with_many_sites_is_traced_once():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(1.0)
        graph = graph_of(ops.cos, x)
        for _ in range(50):
            (x,) = ops.call(graph, x)
        store(ops.repeat(graph, 50, x)[0])
    text = computation(ir).trace("many_sites").lower().as_text()
    assert text.count("stablehlo.cosine") == 1
