"""With `enableStochasticRounding`, updates in half precision are right on average."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.ops import var_updates
from popxl_addons.optimizers import AdamOptimizerStep
from tests.ops.table import BFLOAT16
from tests.programs import PLACEMENTS, load, store
from tests.values.helpers import long

SIZE = 20000
# A fair coin's mean over SIZE throws is this far from a half once in a million tries.
NOISE = 5 * 0.5 / SIZE**0.5
# Added to a float16 1, this is half way to the next value.
HALF_STEP = 2.0**-11

halves = pytest.mark.parametrize("dtype", [np.float16, long(BFLOAT16)])


def new_ir(replicas=1, stochastic=True):
    ir = popxl.Ir(replicas)
    ir.options.enableStochasticRounding = stochastic
    return ir


def filled(value, dtype=np.float32):
    return popxl.variable(np.full(SIZE, value, dtype))


def results_of(build, **options):
    ir = new_ir(**options)
    with ir.main_graph, popxl.in_sequence():
        streams = [store(t) for t in build()]
    with popxl.Session(ir) as session:
        outputs = session.run()
    return [outputs[stream].astype(float) for stream in streams]


def toss():
    """Return SIZE values that are 1 where a rounding went up, and else 0."""
    one = ops.init((SIZE,), popxl.float16) + 1
    return (ops.scaled_add_(one, ops.identity(one), b=HALF_STEP) - 1) * 1024


def assert_independent(tosses):
    tosses = np.reshape(tosses, (-1, SIZE)).astype(float)
    assert abs(tosses.mean(1) - 0.5).max() < NOISE
    neighbours = np.roll(tosses[0], 1)
    correlations = np.corrcoef([*tosses, neighbours]) - np.eye(len(tosses) + 1)
    assert abs(correlations).max() < 2 * NOISE


@pytest.mark.long
@halves
def test_every_update_has_the_exact_mean(dtype):
    spacing, one = float(ml_dtypes.finfo(dtype).eps), np.float32(1)
    step = spacing / 4
    updates = [
        lambda t: var_updates.accumulate_(t, filled(step)),
        lambda t: var_updates.accumulate_square_(t, filled(2), step / 4),
        lambda t: var_updates.accumulate_mean_(t, filled(1 + 4 * step), 3),
        lambda t: var_updates.accumulate_moving_average_(t, filled(2), 1 - step),
        lambda t: var_updates.accumulate_moving_average_square_(t, filled(2**0.5), 1 - step),
        lambda t: var_updates.accumulator_scale_(t, 1 + step),
        lambda t: var_updates.sparse_accumulate_(t, filled(1), popxl.constant(range(SIZE)), f=step),
        lambda t: var_updates.adam_var_update(t, filled(-1), *[popxl.constant(one)] * 2, step),
        lambda t: ops.scaled_add_(t, filled(1, dtype), b=popxl.constant(step)),
    ]
    for result in results_of(lambda: [update(filled(1, dtype)) for update in updates]):
        assert set(result) == {1, 1 + spacing}
        assert abs(result.mean() - 1 - step) < NOISE * spacing


@pytest.mark.long
@halves
def test_the_mean_is_exact_over_the_whole_range(dtype):
    info = ml_dtypes.finfo(dtype)
    values = [-0.3, 1 - 2**-13, 1234.567, float(info.tiny) * 1.3, float(info.max) * 0.9]
    if dtype == np.float16:
        values += [1e-8, -4e-8, 3.3e-6, float(info.tiny) - 2e-8]
    kept = np.float32([np.nan, -np.nan, np.inf, -np.inf, info.max, 0, 0.5])
    kept = np.resize(np.append(kept, np.uint32(2**32 - 1).view(np.float32)), SIZE)

    def build():
        steps = [popxl.variable(kept), *map(filled, values)]
        return [var_updates.accumulate_(filled(0, dtype), step) for step in steps]

    special, *results = results_of(build)
    assert_array_equal(special, kept)
    for value, result in zip(np.float32(values), results, strict=True):
        low, high = np.unique(result)
        assert low < value < high == float(np.nextafter(np.array(low, dtype), info.max))
        assert abs(result.mean() - float(value)) < NOISE * (high - low)


@halves
@pytest.mark.parametrize("stochastic", [True, long(False)])
def test_small_steps_move_weights_only_with_the_option(dtype, stochastic):
    def descend(w: popxl.TensorByRef):
        ops.scaled_add_(w, ops.init(w.shape, w.dtype) + 1, b=-5e-6)

    def build():
        w = filled(0.75, dtype)
        ops.repeat(popxl.gir().create_graph(descend, w), 200, w)
        return [w]

    (weights,) = results_of(build, stochastic=stochastic)
    assert 0.75 - weights.mean() == pytest.approx(1e-3 if stochastic else 0, rel=0.07)


def test_the_optimizer_of_the_addons_rounds_stochastically():
    def build():
        w, grad = filled(1.5, np.float16), filled(1, np.float16)
        factories, graph = AdamOptimizerStep().create_graph(w, grad, lr=2e-4, weight_decay=0)
        graph.bind(factories.init()).call(w, grad)
        return [w]

    (weights,) = results_of(build)
    assert abs(1.5 - 2e-4 - weights.mean()) < NOISE * 2 * HALF_STEP


def test_other_ops_round_to_nearest():
    def build():
        x, step = filled(1, np.float16), filled(HALF_STEP / 2, np.float16)
        single = var_updates.accumulate_(filled(1), filled(2**-25)) - 2**-25
        return x + step, ops.scaled_add(x, step), ops.add_(x, step), single

    assert_array_equal(results_of(build), 1)


@pytest.mark.long
def test_bits_differ_between_ops_iterations_branches_and_runs_and_a_session_repeats_them():
    ir = new_ir()
    ir.num_host_transfers = 10
    with ir.main_graph, popxl.in_sequence():
        stream, yes = popxl.d2h_stream((SIZE,), popxl.float16), popxl.variable(True)
        once = ir.create_graph(lambda: ops.host_store(stream, toss()))

        def branch_and_toss(yes):
            ops.conditional(yes, once, ir.create_graph(lambda: None))
            ops.call(once)

        nested = ir.create_graph(branch_and_toss, yes)
        ops.repeat(once, 3)
        ops.conditional(yes, nested, nested, then_inputs=[yes], else_inputs=[yes])
        ops.call(once)
        ops.repeat(nested, 2, yes)

    session, runs = popxl.Session(ir), []
    for _ in range(2):
        with session:
            runs.append(session.run()[stream])
            session.weights_from_host()
            runs.append(session.run()[stream])
    assert_independent(runs)
    with popxl.Session(ir) as fresh:
        assert_array_equal([fresh.run()[stream] for _ in runs], runs)


@pytest.mark.long
@pytest.mark.parametrize("placement", [p if p == "mixed" else long(p) for p in PLACEMENTS])
def test_replicas_stay_equal_whatever_branches_they_take(placement):
    takes = np.array([True, False, False, False])
    ir = new_ir(4)
    with ir.main_graph, popxl.in_sequence():
        flags, flag = load(takes[0])
        twice = ir.create_graph(lambda: (toss(), toss())[0])
        (inside,) = ops.conditional(flag, twice, ir.create_graph(toss))
        gradient = ops.cast(flag, popxl.float32) * filled(HALF_STEP)
        w = filled(1, np.float16)
        var_updates.accumulate_(w, ops.collectives.replicated_all_reduce(gradient))
        streams = [store(inside), store((w - 1) * 1024)]
    with popxl.Session(ir, placement=placement) as session:
        outputs = session.run({flags: takes})
    tosses = np.stack([outputs[stream] for stream in streams], 1)
    assert_array_equal(tosses, [tosses[0]] * 4)
    assert_independent(tosses[0])


def test_a_sum_over_folded_replicas_comes_after_the_rounding():
    ir, steps = new_ir(2), np.full((2, SIZE), HALF_STEP, np.float32)
    with ir.main_graph, popxl.in_sequence():
        stream, step = load(steps[0])
        rounded = var_updates.accumulate_(ops.init((SIZE,), popxl.float16) + 1, step)
        out = store(ops.collectives.replicated_all_reduce(rounded))
    with popxl.Session(ir, placement="folded") as session:
        assert set(session.run({stream: steps})[out].flat) == {2, 2 + 4 * HALF_STEP}


def test_the_option_is_part_of_the_cache_key_and_adds_no_state_when_off(tmp_path):
    tosses, sizes = [], []
    for stochastic in (False, True, True):
        ir = new_ir(stochastic=stochastic)
        options = ir.options
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        with ir.main_graph, popxl.in_sequence():
            stream = store(toss())
        with popxl.Session(ir) as session:
            tosses.append(session.run()[stream])
            report = session.report()
        sizes.append((report.cache_hit, report.variable_bytes))
    assert sizes == [(False, 0), (False, 8), (True, 8)]
    assert not tosses[0].any()
    assert_independent(tosses[1])
    assert_array_equal(tosses[2], tosses[1])
