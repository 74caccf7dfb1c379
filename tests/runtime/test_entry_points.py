"""Several programs over one copy of the state."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popart
import popxl
import popxl_addons as addons
from popxl import ops
from popxl._base.jax_internals import cpu_devices
from popxl.ops import collectives
from popxl_addons.transforms.repeat_graph import repeat_graph
from tests.programs import load, store

PLACEMENTS = ["folded", *(pytest.param(p, marks=pytest.mark.long) for p in ("spread", "mixed"))]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_training_and_evaluation_share_variables_buffers_and_graphs(placement):
    rng = np.random.default_rng(0)
    start, x, held_out = (
        rng.normal(size=shape).astype(np.float32) for shape in ((200, 100), (4, 200), (3, 4, 200))
    )
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        w, last = popxl.variable(start), popxl.remote_buffer((200,), popxl.float32)
        train_in, batch = load(x[0], "x")
        model = ir.create_graph(ops.matmul, batch, w)
        (y,) = ops.call(model, batch, w)
        w += collectives.replicated_all_reduce(batch.reshape((200, 1)) @ y.reshape((1, 100)) * 1e-3)
        ops.remote_store(last, 0, batch)

    def evaluate(w):
        difference = ops.host_load(eval_in) - ops.remote_load(last, 0)
        ops.host_store(eval_out, ops.call(model, difference, w)[0])

    with ir.entry_point("evaluate"):
        ir.num_host_transfers = 3
        eval_in = popxl.h2d_stream((200,), popxl.float32, "x")
        eval_out = popxl.d2h_stream((100,), popxl.float32)
        ops.repeat(ir.create_graph(evaluate, w), ir.num_host_transfers, w)
    assert (ir.num_host_transfers, train_in.tensor_id, eval_in.tensor_id) == (1, "x", "evaluate/x")

    with popxl.Session(ir, placement=placement) as session:
        assert session.expected_inputs() == {train_in}
        assert session.expected_inputs("evaluate") == {eval_in}
        outputs = session.create_host_outputs("evaluate")
        for _ in range(2):
            session.run({train_in: x})
            start = start + x.T @ (x @ start) * 1e-3
            session.run_with_outputs({eval_in: held_out}, outputs, entry_point="evaluate")
            assert_allclose(outputs[eval_out], (held_out - x) @ start, atol=1e-3)
        session.write_variable_data(w, 2 * start)
        doubled = session.run({eval_in: held_out}, entry_point="evaluate")[eval_out]
        assert_allclose(doubled, (held_out - x) @ start * 2, atol=1e-3)
    assert_array_equal(session.get_tensor_data(w), 2 * start)
    assert ir.get_all_h2d_streams() == {train_in, eval_in}


@pytest.mark.parametrize("placement", ["folded", "mixed"])
def test_state_that_one_entry_point_makes_differ_differs_in_all(placement):
    ir = popxl.Ir(4)
    with ir.main_graph:
        a, b, c = (popxl.variable([1, 2], retrieval_mode="all_replicas") for _ in range(3))
        same, shard = popxl.variable([5, 5]), popxl.replica_sharded_variable(np.arange(4))[1]
    # In this order, each round of the analysis finds only one more variable to differ.
    with ir.entry_point("read"):
        total = store(collectives.replicated_all_reduce(c * same))
    with ir.entry_point("b to c"):
        c += b
    with ir.entry_point("a to b"):
        b += a
    with ir.entry_point("shard to a"):
        a += shard
    with popxl.Session(ir, placement=placement) as session:
        for name in ("shard to a", "a to b", "b to c"):
            session.run(entry_point=name)
        assert_array_equal(session.run(entry_point="read")[total], [[90, 150]] * 4)
    assert_array_equal(session.get_tensor_data(c), np.arange(4)[:, None] + [3, 6])
    if placement == "folded":
        assert session.report("read").variable_bytes == (4 + 1) * 8


def test_there_is_one_device_copy():
    def copies():
        return sum(array.shape == (321, 123) for array in cpu_devices(1)[0].client.live_arrays())

    ir = popxl.Ir()
    with ir.entry_point("double"):
        w = popxl.variable(np.ones((321, 123)))
        w += w
    with ir.entry_point("sum") as graph:
        total = store(ops.sum(w))
    assert ir.main_graph.variables == (w,) and w in graph
    with popxl.Session(ir) as session:
        for expected in (2, 4):
            session.run(entry_point="double")
            assert session.run(entry_point="sum")[total] == expected * w.nelms
            assert copies() == 1
    assert copies() == 0


def test_an_edit_of_one_entry_point_leaves_the_others_in_the_cache(tmp_path):
    def hits(edit):
        ir = popxl.Ir(2)
        options = ir.options
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        with ir.entry_point("edited"):
            w = popxl.variable([1.0, 2.0])
            edit(w)
        with ir.main_graph:
            buffer, v = popxl.remote_buffer((2,), popxl.float32), popxl.variable([3.0, 4.0])
            (y,) = ops.call(ir.create_graph(lambda w: w * 2 * 3, w), w)
            result = store(y + v + v + ops.remote_load(buffer, 0))
        with popxl.Session(ir, placement="folded") as session:
            assert session.run()[result].tolist() == [[12, 20]] * 2
        return session.report().cache_hit, session.report("edited").cache_hit

    def larger(w):
        ops.remote_store(popxl.remote_buffer((2,), popxl.float32), 0, w * popxl.variable(2.0) * 3)
        store(ops.call(popxl.gir().create_graph(ops.exp, w), w)[0])

    assert [hits(store), hits(larger), hits(store)] == [(False, False), (True, False), (True, True)]
    assert hits(lambda w: ops.add_(w, load(np.float32(0))[1])) == (False, False)


def test_a_fault_stands_until_what_it_may_have_spoilt_is_written_again(capfd):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        steps, buffer = popxl.variable(0), popxl.remote_buffer((), popxl.int32, 2)
        offset, at = load(np.int32(0))
        steps += 1
        ops.remote_store(buffer, at, steps)
    with ir.entry_point("peek"):
        entry = store(ops.remote_load(buffer, ops.host_load(offset)))

    with popxl.Session(ir) as session:
        session.run({offset: 1})
        with pytest.raises(popart.exception, match=r"out of range.*writes no variable"):
            session.run({offset: 2}, entry_point="peek")
    assert session.get_tensor_data(steps) == 1

    for recovers, expected in ((False, 2), (True, 4)):
        with session:
            with pytest.raises(popart.exception, match="may be partly updated"):
                session.run({offset: 2})
            assert session.run({offset: 0}, entry_point="peek")[entry] == 0
            if recovers:
                session.run({offset: 0})
        assert session.get_tensor_data(steps) == expected
        assert ("partly updated" in capfd.readouterr().err) != recovers


def test_state_that_one_entry_point_loses_is_restored_for_all():
    def check(x):
        jax.debug.callback(lambda x: 1 / int(x), x)
        return x

    ir = popxl.Ir()
    with ir.entry_point("add"):
        stream, x = load(np.int32(0))
        count = popxl.variable(5)
        count += popxl.custom_op(check)(x)
    with ir.entry_point("read"):
        result = store(count)
    with popxl.Session(ir) as session:
        with pytest.raises(popart.popart_runtime_error, match="lost"):
            session.run({stream: 0}, entry_point="add")
        with pytest.raises(popart.popart_runtime_error, match="lost"):
            session.run(entry_point="read")
        session.weights_from_host()
        session.run({stream: 1}, entry_point="add")
        assert session.run(entry_point="read")[result] == 6


def test_entry_points_never_round_with_the_same_bits():
    ir = popxl.Ir()
    ir.options.enableStochasticRounding = True
    for name in "ab":
        with ir.entry_point(name):
            w = popxl.variable(np.ones(20_000), popxl.bfloat16, name)
            ops.var_updates.accumulate_(w, popxl.constant(np.full(20_000, 2.0**-8), popxl.bfloat16))
    with ir.entry_point("neither"):
        store(w)
    session = popxl.Session(ir)
    for name in "ab":
        with session:
            session.run(entry_point=name)
            session.run(entry_point="neither")
    a, b = (session.get_tensor_data(w) > 1 for w in ir.main_graph.variables)
    assert_allclose([a.mean(), b.mean(), (a == b).mean()], 0.5, atol=0.02)


def test_mistakes_in_a_run_name_the_way_out():
    ir = popxl.Ir()
    with ir.entry_point("prefill"):
        prompt, _ = load(np.int32(0), "x")
    with ir.entry_point("decode", num_host_transfers=2) as decode, popxl.in_sequence():
        token, _ = load(np.int32(0), "x")
        ops.repeat(ir.create_graph(lambda: (ops.host_load(token), None)[1]), 2)
    with popxl.Session(ir) as session:
        ir.entry_point("late")
        for name, error, message in (
            ("late", ValueError, r"no entry point 'late'.*\['prefill', 'decode'\]"),
            (None, ValueError, r"main graph has no ops.*\['prefill', 'decode'\]"),
            (decode, TypeError, "by its name"),
            ("decode", ValueError, r"entry point 'decode' uses.*'prefill/x' \(of entry point 'pre"),
        ):
            with pytest.raises(error, match=message):
                session.run({prompt: 0}, entry_point=name)
        with pytest.raises(popart.exception, match="`num_host_transfers` of entry point 'decode'"):
            session.run({token: [0, 0]}, entry_point="decode")
        assert "tensor<2xi32>" in session.stablehlo(entry_point="decode")
    with pytest.raises(RuntimeError, match="no ops in entry point 'late'"):
        popxl.Session(ir)


def test_mistakes_in_building_name_the_way_out():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable([1.0], name="w")
        doubled = w * 2
    with ir.entry_point("evaluate", 0) as evaluate:
        tripled = w * 3
        with pytest.raises(ValueError, match=r"belongs to the main graph\. They share only var"):
            ops.exp(doubled)
        with pytest.raises(ValueError, match="Pass it in as an input"):
            ir.create_graph(lambda: w * 2)
    with ir.main_graph:
        with pytest.raises(ValueError, match="belongs to entry point 'evaluate'"):
            ops.exp(tripled)
        with pytest.raises(ValueError, match="only a Session can run"):
            ops.call(evaluate)
    with pytest.raises(popart.exception, match="cannot be differentiated"):
        popxl.transforms.autodiff(evaluate)
    with pytest.raises(ValueError, match="of entry point 'evaluate' is 0"):
        popxl.Session(ir)
    with evaluate:
        ir.num_host_transfers = 1
        w += 1
    with pytest.raises(popart.exception, match=r"ambiguity detected\. In entry point 'evaluate'"):
        popxl.Session(ir)
    for name, error in (("", ValueError), (None, TypeError)):
        with pytest.raises(error, match="name"):
            ir.entry_point(name)


def test_a_second_definition_must_ask_to_replace_the_first():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(1)
    bump = ir.create_graph(lambda w: ops.add_(w, popxl.constant(1)), w)

    def cell(factor, **options):
        with ir.entry_point("step", **options) as graph:
            stream, x = load(np.int32(0), "x")
            result = ops.call_with_info(bump, w)
            result.set_parent_input_modified(w)
            ops.host_store(popxl.d2h_stream((), popxl.int32, "y"), x * result.outputs[0] * factor)
        return graph, stream

    ir.entry_point("step", 2)
    first, stale = cell(10, replace=True)
    with pytest.raises(ValueError, match=r"'step' has ops.*programs\.py.*replace=True"):
        cell(100, num_host_transfers=3)
    earlier = popxl.Session(ir)
    second, stream = cell(100, replace=True)
    assert (second.name, ir.get_all_h2d_streams()) == ("step", {stream})
    with pytest.raises(ValueError, match="has been replaced"), first:
        pass
    with earlier:
        assert earlier.run({"x": 1}, entry_point="step")["y"] == 20
        with pytest.raises(RuntimeError, match="Make a new Session"):
            earlier.watch(w, {"x": 1}, entry_point="step")
    with popxl.Session(ir) as session:
        assert session.run({"x": 1}, entry_point="step")["y"] == 300
        with pytest.raises(ValueError, match="another definition"):
            session.run({stale: 1}, entry_point="step")


def buckets(cache=None, replicas=1):
    ir = popxl.Ir(replicas)
    ir.options.enableEngineCaching, ir.options.cachePath = bool(cache), str(cache)
    with ir.main_graph:
        total = popxl.variable(0, name="total")
    graphs = {}
    for length in (2, 4, 8):
        with ir.entry_point(f"add {length}", lazy=True) as graphs[length]:
            total += load(np.zeros(length, np.int32), "x")[1].sum()
    return ir, graphs


def test_a_lazy_entry_point_is_compiled_once_at_its_first_use(monkeypatch, capfd):
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    with popxl.Session(buckets()[0]) as session:
        assert len(session.expected_inputs("add 8")) == 1
        assert "Starting compilation" not in capfd.readouterr().err
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: session.run({"x": [1] * 4}, entry_point="add 4"), range(3)))
        assert capfd.readouterr().err.count("Starting compilation") == 1
        session.run_with_outputs({"x": [10, 20]}, entry_point="add 2")
        assert repr(session).endswith("'add 2', 'add 4', 'add 8' (not compiled yet)>")
        assert not session.report("add 8").cache_hit and "not compiled" not in repr(session)
    assert session.get_tensor_data("total") == 42


def test_edits_reach_neither_a_lazy_entry_point_nor_its_cache_file(tmp_path):
    ir, graphs = buckets(tmp_path)
    session = popxl.Session(ir)
    with graphs[2]:
        ops.add_(ir.main_graph.variables[0], popxl.constant(100))
    ir.options.enableEngineCaching = False
    with session:
        session.run({"x": [1, 2]}, entry_point="add 2")
    assert session.get_tensor_data("total") == 3
    assert popxl.Session(buckets(tmp_path)[0]).report("add 2").cache_hit


def test_a_lazy_entry_point_is_checked_with_the_session():
    ir = popxl.Ir()
    with ir.entry_point("roots", lazy=True):
        ops.exp(popxl.variable(1))
    with pytest.raises(popart.exception, match="floating-point"):
        popxl.Session(ir)


def test_a_name_means_the_stream_of_the_entry_point_that_runs():
    ir = popxl.Ir()
    with ir.main_graph:
        shared, x = load(np.int32(0), "x")
        y = popxl.d2h_stream((), popxl.int32, "y")
        ops.host_store(y, x + 1)
    with ir.entry_point("both"):
        own = load(np.int32(0), "x")[1]
        ops.host_store(popxl.d2h_stream((), popxl.int32, "y"), ops.host_load(shared) - own)
    with popxl.Session(ir) as session:
        outputs = session.run({"x": 1})
        assert outputs == {y: 2} and outputs["y"] is outputs.get("y") is outputs[y]
        assert ("y" in outputs, "x" in outputs, outputs.get("x", 7)) == (True, False, 7)
        with pytest.raises(KeyError, match=r"'x' is not an output.*\['y'\]"):
            outputs["x"]
        both = session.run({"x": 5, "both/x": 1}, entry_point="both")
        assert both["y"] == both["both/y"] == 4
        session.run_with_outputs({"x": 8}, {"y": (filled := np.zeros((), np.int32))})
        assert filled == 9
        for inputs, message in (
            ({"x": 1, shared: 1}, "twice"),
            ({"z": 1}, r"Missing: \['x'\].*'z' \(not one of \['x'\]\)"),
        ):
            with pytest.raises(ValueError, match=message):
                session.run(inputs)


def test_reprs_say_what_there_is():
    ir = buckets(replicas=2)[0]
    names = "['add 2', 'add 4', 'add 8']"
    contents = f"2 replicas, 1 variable of 4 B, 12 ops, entry points {names}"
    assert repr(ir) == f"Ir[id={ir.id}] with {contents}"
    session = popxl.Session(ir, placement="folded")
    assert repr(session).startswith(
        f"<Session of Ir[id={ir.id}]: detached; folded, 2 replicas on 1 device ("
    )
    with session:
        assert ": attached; " in repr(session) and "; 1 variable of 4 B; " in repr(session)


def test_listings_and_drawings_show_the_variables_in_use(tmp_path):
    ir = popxl.Ir()
    with ir.entry_point("evaluate", 3) as graph:
        store(popxl.variable([1.0], name="w"))
    assert graph.listing().startswith("entry point evaluate (host_transfers=3):\n  variable w:")
    assert graph.listing() in ir.listing()
    ir.dot_checkpoint("check", tmp_path)
    assert "<b>w</b>" in (tmp_path / "check_g1.dot").read_text()


def test_the_addons_work_in_an_entry_point():
    ir = popxl.Ir()
    with ir.main_graph:
        count = popxl.variable(0)
        count += 1
    with ir.entry_point("tens") as tens, popxl.in_sequence():
        inner = ir.create_empty_graph()
        ops.call(inner)
        with inner:
            ops.add_(addons.route_tensor_into_graph(count, modified=True), popxl.constant(10))
        count += 100
    repeat_graph(tens, 2)
    with addons.TaskSession([], [], addons.NamedTensors(count=count), ir=ir) as session:
        session.run()
        session.run(entry_point="tens")
    assert (session.get_tensor_data(count), session.session_state["steps"]) == (221, 1)
