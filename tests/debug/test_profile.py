"""`Session.profile` puts XLA's kernels and buffers down to the user's scopes and lines."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.transforms import autodiff
from tests.debug.helpers import long
from tests.lowering.helpers import graph_of, here
from tests.programs import load, store

ROWS = 256


def layer(x, w):
    with popxl.name_scope("product"):
        return x @ w


PRODUCT = here(-3)


def model(replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.zeros((ROWS, 8), np.float32))
        w, steps = popxl.variable(np.eye(8, dtype=np.float32)), popxl.variable(0)
        graph = graph_of(layer, x, w)
        with popxl.name_scope("first"):
            (x,) = ops.call(graph, x, w)
        with popxl.name_scope("loop"):
            (x,) = ops.repeat(graph, 5, x, w)
        with popxl.name_scope("wide"):
            (x,) = ops.call(graph_of(lambda x: layer(x @ x.T, x), x), x)
        store(x)
        steps += 1
    data = np.ones((replicas, ROWS, 8), np.float32)
    return ir, {stream: data if replicas > 1 else data[0]}, steps


def slices(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


@pytest.mark.parametrize(
    ("replicas", "placement"), [(1, None), long(2, "spread"), long(2, "folded")]
)
def test_scopes_follow_calls_and_loops_and_no_state_changes(replicas, placement, tmp_path):
    ir, inputs, steps = model(replicas)
    with popxl.Session(ir, placement=placement) as session:
        session.run(inputs)
        profile = session.profile(inputs)
        session.run(inputs)
    assert_array_equal(session.get_tensor_data(steps), 2)

    scopes = profile.by_scope
    assert {"", "first/product", "loop/product", "wide/product"} <= set(scopes)
    assert 0 < scopes["wide/product"].seconds < scopes["wide"].seconds < scopes[""].seconds
    assert sum(c.seconds for c in profile.by_line.values()) == pytest.approx(scopes[""].seconds)
    products = [scopes[f"{name}/product"].seconds for name in ("first", "loop", "wide")]
    assert profile.by_line[PRODUCT].seconds == pytest.approx(sum(products))

    square = replicas * ROWS * ROWS * 4
    assert square <= scopes["wide"].temporary_bytes < 1.1 * square
    assert scopes["loop"].temporary_bytes < 0.1 * square
    assert "wide/product" in str(profile)
    assert f"{PRODUCT.rpartition('/')[2]}  matmul" in str(profile)

    names = [each["name"] for each in slices(profile, tmp_path)]
    devices, line = 2 if placement == "spread" else 1, PRODUCT.rpartition("/")[2]
    assert names.count(f"loop/product/matmul ({line})") >= 5 * devices
    assert "wide" in names
    assert not any("fusion" in name for name in names)


@pytest.mark.long
def test_slices_of_one_lane_nest(tmp_path):
    ir, inputs, _ = model()
    with popxl.Session(ir) as session:
        found = slices(session.profile(inputs), tmp_path)
    spans = [(e["tid"], round(e["ts"] * 1e3), round((e["ts"] + e["dur"]) * 1e3)) for e in found]
    for lane, start, end in spans:
        assert not any(lane == other and start < a < end < b for other, a, b in spans)


@pytest.mark.long
def test_a_gradient_has_the_scope_of_its_op_and_a_branch_not_taken_no_time(tmp_path):
    def unused(x):
        with popxl.name_scope("skipped"):
            return x @ x

    ir = popxl.Ir()
    options = ir.options
    options.enableEngineCaching, options.cachePath = True, str(tmp_path / "cache")
    with ir.entry_point("train"):
        (flags, flag), (stream, x) = load(np.array(True)), load(np.ones((64, 64), np.float32))
        graph = graph_of(layer, x, x)
        gradient, site = autodiff(graph), ops.call_with_info(graph, x, x)
        with popxl.name_scope("backward"):
            dx, _ = ops.call(gradient.graph, x, inputs_dict=gradient.inputs_dict(site))
        store(*ops.conditional(flag, graph_of(unused, x), graph_of(ops.exp, x), [dx], [dx]))
    popxl.Session(ir)
    with popxl.Session(ir) as session:
        inputs = {flags: np.array(False), stream: np.ones((64, 64), np.float32)}
        profile = session.profile(inputs, entry_point="train")
    assert profile.by_scope["backward/product"].seconds > 0
    assert "skipped" not in profile.by_scope
    assert "matmul_grad" in str(profile)


@pytest.mark.long
def test_what_keeps_a_profile_from_being_made_is_explained(tmp_path):
    ir, inputs, _ = model()
    session = popxl.Session(ir)
    with pytest.raises(ValueError, match="attached .* `profile`"):
        session.profile(inputs)
    with session:
        with pytest.raises(ValueError, match="Missing"):
            session.profile()
        with jax.profiler.trace(tmp_path), pytest.raises(RuntimeError, match="running already"):
            session.profile(inputs)
