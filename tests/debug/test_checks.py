"""`enableFloatingPointChecks` names the op that went wrong first, and lets right programs be."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.errors import ApplicationRuntimeError
from popxl.ops.collectives import replicated_all_reduce, replicated_reduce_scatter
from popxl.transforms import autodiff
from tests.debug.helpers import FOLDED_AND_LONG, counting_down, long
from tests.lowering.helpers import graph_of, here
from tests.programs import load, run, store

BFLOAT16 = popxl.bfloat16.as_numpy()
INF = np.inf


def checked(replicas=1):
    ir = popxl.Ir(replicas)
    ir.options.enableFloatingPointChecks = True
    return ir


def run_checked(build, *arrays, **settings):
    def with_checks(*tensors):
        popxl.gir().options.enableFloatingPointChecks = True
        return build(*tensors)

    return run(with_checks, *arrays, **settings)


def fault(build, *arrays, **settings):
    with pytest.raises(ApplicationRuntimeError) as raised:
        run_checked(build, *arrays, **settings)
    return str(raised.value)


def ones_but(value, dtype=np.float32):
    """Return a large array in which one element is `value`."""
    array = np.ones((200, 200), dtype)
    array[123, 45] = value
    return array


@pytest.mark.long
def test_the_first_op_is_named_with_its_line_and_scope():
    def build(x):
        with popxl.name_scope("block"), popxl.name_scope("norm"):
            y = ops.log(x)
        return ops.sum(y / (x - x))

    message = fault(build, ones_but(-1))
    assert message.startswith(f"`log` at {here(-4)}: it made a NaN in 'block/norm/log_out'")
    assert "on replica 0, in the scope 'block/norm'" in message


@pytest.mark.parametrize(
    ("name", "build", "x"),
    [
        ("mul", lambda x: ops.tanh(x * x), ones_but(300, np.float16)),
        long("exp", lambda x: ops.sum(ops.exp(x)), ones_but(100, BFLOAT16)),
        long("matmul", lambda x: x @ x.T, ones_but(300, np.float16)),
        long("sum", lambda x: ops.sum(x), np.full(40_000, 2, np.float16)),
        long("cast", lambda x: ops.cast(x, popxl.float16), ones_but(-1e5)),
        long("div", lambda x: 1 / x, ones_but(0)),
        ("add_", lambda x: ops.add_(ops.slice_(x, 100, 150), x[100:150]), ones_but(3e38)),
    ],
)
def test_an_overflow_is_a_fault(name, build, x):
    message = fault(build, x)
    assert message.startswith(f"`{name}` at ")
    assert "overflowed" in message


@pytest.mark.long
def test_float8_overflows_to_nan():
    def build(x):
        return ops.pow2scale_cast_to_fp8(x, popxl.constant(0), popxl.float8_143)

    assert "made a NaN" in fault(build, ones_but(1000))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [long(np.float32), np.float16])
def test_a_mask_is_no_fault_in_either_direction(dtype):
    mask = np.triu(np.full((64, 64), -INF, dtype), 1)

    def attend(x):
        added = (x + popxl.constant(mask)) * 0.5
        selected = ops.where(popxl.constant(mask < 0), popxl.constant(-INF, x.dtype), x)
        return ops.softmax(added, 1) + ops.exp(ops.log_softmax(selected, 1))

    def build(x):
        graph = graph_of(attend, x)
        gradient, site = autodiff(graph), ops.call_with_info(graph, x)
        y = site.outputs[0]
        return y, *ops.call(gradient.graph, y, inputs_dict=gradient.inputs_dict(site))

    y, dx = run_checked(build, np.zeros((64, 64), dtype))
    assert_allclose(y, 2 * np.tri(64) / np.arange(1, 65)[:, None], rtol=5e-3)
    assert np.isfinite(dx).all()


@pytest.mark.long
def test_a_mask_hides_no_overflow_beside_it_and_may_not_cover_a_whole_row():
    mask = np.float16([-INF, 6e4])
    assert fault(lambda x: x + popxl.constant(mask), np.float16([1, 6e4])).startswith("`add`")
    assert fault(lambda x: ops.softmax(x, 0), mask[:1]).startswith("`softmax`")


@pytest.mark.long
def test_an_infinity_that_an_op_spells_out_is_no_fault_and_nor_is_one_from_the_host():
    @popxl.custom_op
    def scaled_and_masked(x):
        return jnp.where(x > 0, 2 * x, -jnp.inf)

    def build(x):
        return ops.pad(x, [(1, 0)], value=-INF), scaled_and_masked(x), x * x

    padded, masked, squares = run_checked(build, np.float32([-1, 2, -INF]))
    assert_array_equal(padded, [-INF, -1, 2, -INF])
    assert_array_equal(masked, [-INF, 4, -INF])
    assert_array_equal(squares, [1, 4, INF])


@pytest.mark.long
def test_a_custom_op_is_checked():
    @popxl.custom_op
    def root(x):
        return jnp.sqrt(x)

    assert "made a NaN" in fault(root, ones_but(-1))


@pytest.mark.parametrize("placement", FOLDED_AND_LONG)
def test_the_trail_leads_through_loops_and_calls_to_the_replica_that_failed_first(placement):
    lines = {}

    def root(x):
        lines["root"], y = here(), ops.sqrt(x)
        return y

    def inner(x, total):
        graph = graph_of(root, x)
        (first,) = ops.call(graph, x)
        with popxl.name_scope("second"):
            lines["call"], (second,) = here(), ops.call(graph, x - 1)
        return x - 1, total + first + second

    def outer(x, total):
        lines["inner"], results = here(), ops.repeat(graph_of(inner, x, total), 3, x, total)
        return results

    def build(x):
        lines["outer"], results = here(), ops.repeat(graph_of(outer, x, x), 4, x, x)
        return results

    # Replica 2 gets to -1 in its eighth turn, and replica 0 in its tenth.
    message = fault(build, np.float32([9, 99, 7, 99]), replicas=4, placement=placement)
    op, replica, call, *loops, _ = message.splitlines()
    assert op.startswith(f"`sqrt` at {lines['root']}: ")
    assert replica == "  on replica 2"
    assert call.startswith(f"  in `call` at {lines['call']}, which runs '")
    assert call.endswith("in the scope 'second'")
    assert loops[0].startswith(f"  in iteration 1 of `repeat` at {lines['inner']}")
    assert loops[1].startswith(f"  in iteration 2 of `repeat` at {lines['outer']}")


@pytest.mark.long
@pytest.mark.parametrize("placement", FOLDED_AND_LONG)
def test_a_loop_on_a_condition_is_checked_until_each_replica_leaves_it(placement):
    ir, stream, _ = counting_down(checked(4))
    with popxl.Session(ir, placement=placement) as session:
        session.run({stream: np.float32([1, 6, 0, 3])})
        with pytest.raises(
            ApplicationRuntimeError, match="replica 3\n  in iteration 2 of `repeat_w"
        ):
            session.run({stream: np.float32([1, 6.5, 0, 2.5])})


@pytest.mark.parametrize("placement", FOLDED_AND_LONG)
def test_a_branch_is_checked_only_for_the_replicas_that_take_it(placement):
    ir = checked(4)
    with ir.main_graph:
        (flags, flag), (xs, x) = load(np.array(True)), load(np.float32(0))
        sides = graph_of(ops.sqrt, x), graph_of(lambda x: ops.sqrt(-x), x)
        out = store(ops.conditional(flag, *sides, [x], [x])[0])
    data = np.float32([4, -9, -16, 25])
    with popxl.Session(ir, placement=placement) as session:
        assert_array_equal(session.run({flags: data > 0, xs: data})[out], [2, 3, 4, 5])
        with pytest.raises(ApplicationRuntimeError, match="on replica 3\n  in `conditional`"):
            session.run({flags: data == 4, xs: data})


@pytest.mark.parametrize("placement", [long("spread"), "folded"])
@pytest.mark.parametrize("collective", [replicated_all_reduce, long(replicated_reduce_scatter)])
def test_a_collective_answers_for_the_operands_of_its_group(collective, placement):
    ir = checked(2)
    with ir.main_graph:
        stream, x = load(np.zeros(2, np.float16))
        store(collective(x))
    with popxl.Session(ir, placement=placement) as session:
        session.run({stream: np.float16([[1, 1], [-INF, 1]])})
        with pytest.raises(ApplicationRuntimeError, match=f"^`{collective.__name__}`.*overflowed"):
            session.run({stream: np.float16([[1, 4e4], [1, 4e4]])})


@pytest.mark.long
def test_a_gradient_is_checked_if_it_is_used_and_has_the_line_of_its_op():
    def power(x, exponent):
        with popxl.name_scope("power"):
            return ops.pow(x, exponent)

    line = here(-2)

    def gradient_of(operand):
        def build(x):
            graph = graph_of(power, x, x)
            gradient, site = autodiff(graph), ops.call_with_info(graph, x, popxl.constant(2.0))
            seed = popxl.constant(1.0)
            return ops.call(gradient.graph, seed, inputs_dict=gradient.inputs_dict(site))[operand]

        return build

    assert run_checked(gradient_of(0), np.float32(-3)) == -6
    message = fault(gradient_of(1), np.float32(-3))
    assert message.startswith(f"`pow_grad` at {line}: it made a NaN")
    assert "in the scope 'power'" in message


@pytest.mark.parametrize("placement", [long("spread"), "folded"])
def test_a_run_that_raises_is_undone(placement):
    ir = checked(2)
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.float32(0))
        buffer, total = popxl.remote_buffer((), popxl.float32, 1), popxl.variable(1.0)
        total += replicated_all_reduce(ops.sqrt(x))
        before = store(ops.remote_load(buffer, 0))
        ops.remote_store(buffer, 0, total)
    with popxl.Session(ir, placement=placement) as session:
        session.run({stream: np.float32([1, 4])})
        with pytest.raises(ApplicationRuntimeError, match="undone"):
            session.run({stream: np.float32([1, -4])})
        assert session.get_tensor_data(total) == 4
        assert_array_equal(session.run({stream: np.float32([9, 0])})[before], [4, 4])
    assert session.get_tensor_data(total) == 7


def table():
    return popxl.variable(np.ones((5, 5), np.float32), name="table")


def pair():
    return popxl.constant(np.ones((2, 5), np.float32))


def window(i):
    return ops.dynamic_update(table(), i[1], pair(), [0], [2], True)


# Each takes two indices, the second of which may go up to the number given.
INDEXED = {
    "gather": (lambda i: table()[i], 4),
    "take_along_axis": (lambda i: ops.take_along_axis(pair(), i.reshape((2, 1))), 4),
    "onehot": (lambda i: ops.onehot(i, popxl.constant(5), popxl.constant([0, 1]), -1), 4),
    "scatter": (lambda i: ops.scatter(table(), i.reshape((2, 1)), pair()), 4),
    "scatter_reduce": (lambda i: ops.scatter_reduce(pair(), i, "sum", axis_size=7), 6),
    "sparse_accumulate_": (lambda i: ops.var_updates.sparse_accumulate_(table(), pair(), i), 4),
    "dynamic_slice": (lambda i: ops.dynamic_slice(table(), i, [0, 1], [5, 3], True), 2),
    "dynamic_update": (window, 3),
    "dynamic_update_": (
        lambda i: ops.dynamic_update_(pair() + 1, i, pair()[:, :2], [1], [2], True),
        3,
    ),
    "nll_loss": (lambda i: ops.nll_loss(pair(), i), 4),
    "nll_loss_with_softmax_grad": (lambda i: ops.nll_loss_with_softmax_grad(pair(), i)[1], 4),
    "cross_entropy": (lambda i: ops.cross_entropy(pair(), i), 4),
}


@pytest.mark.parametrize("name", ["gather", *map(long, list(INDEXED)[1:])])
def test_an_index_out_of_range_is_a_fault(name):
    (build, last), ir = INDEXED[name], checked()
    with ir.main_graph:
        stream, indices = load(np.int32([0, 0]))
        store(build(indices))
    with popxl.Session(ir) as session:
        session.run({stream: np.int32([0, last])})
        for index in (last + 1, -1):
            with pytest.raises(ApplicationRuntimeError, match=f"^`{name}` .* index {index}, "):
                session.run({stream: np.int32([0, index])})


@pytest.mark.parametrize("dtype", [long(np.int32), np.uint32])
def test_an_index_that_was_asked_for_is_no_fault(dtype):
    def build(i):
        rows = ops.gather(table(), i, zero_OOR=True)
        return rows, ops.cross_entropy(pair(), i), ops.nll_loss(pair(), i, ignore_index=-100)

    rows, entropy, nll = run_checked(build, np.int32([3, -100]).astype(dtype))
    assert_array_equal(rows, [[1] * 5, [0] * 5])
    assert_allclose([entropy, nll], [np.log(5), 0], rtol=1e-6)


@pytest.mark.long
def test_the_option_is_part_of_the_cache_key_and_adds_nothing_when_off(tmp_path):
    def session(is_on):
        ir = popxl.Ir()
        options = ir.options
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        options.enableFloatingPointChecks = is_on
        with ir.main_graph:
            x = popxl.variable(-1.0)
            store(ops.repeat(graph_of(ops.sqrt, x), 2, x)[0])
        return popxl.Session(ir)

    with session(False) as off:
        assert np.isnan(*off.run().values())
        assert "ui8" not in off.stablehlo()
    for is_hit in (False, True):
        with session(True) as on, pytest.raises(ApplicationRuntimeError, match="iteration 0"):
            assert on.report().cache_hit == is_hit
            on.run()


def test_a_nan_in_a_variable_or_an_input_is_named_at_the_first_op_that_reads_it():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.zeros(2, np.float32), "pixels")
        weights = [popxl.variable([1.0, 2.0], name=name) for name in ("first", "second")]
        layer = graph_of(lambda x, w: ops.maximum(x, w.reshape_((1, 2))).flatten(), x, x)
        line = here(-1)
        for w in weights:
            (x,) = ops.call(layer, x, w)
        store(x)
    damaged = np.float32([0, np.nan])
    with popxl.Session(ir, check_nans=True) as session:
        with pytest.raises(ApplicationRuntimeError, match=f"^`maximum` at {line}.*stream 'pixels'"):
            session.run({stream: damaged})
        session.write_variable_data(weights[1], damaged)
        with pytest.raises(ApplicationRuntimeError, match="NaN, which came from the variable 'sec"):
            session.run({stream: np.float32([INF, 1])})
