"""What the table cannot say about the ops of language models: real sizes, replicas and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
from popxl import ops
from popxl.errors import PopartError, SurprisingValueWarning
from tests.lowering.helpers import graph_of, scratch_bytes
from tests.ops.table import BFLOAT16
from tests.programs import PLACEMENTS, load, run, store
from tests.values.helpers import gradients, gradients_of

SEED = np.uint32([1, 2])


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_replicas_know_their_index_and_write_their_own_positions(placement):
    def build(cache, new):
        pairs = popxl.gir().replica_grouping(stride=2)
        positions = ops.stack([ops.replica_index(), ops.replica_index(pairs)])
        return ops.dynamic_update_(cache, positions, new, [1], [1], True)

    arrays = np.zeros((4, 2, 5), BFLOAT16), np.ones((4, 2, 1), BFLOAT16)
    expected = np.eye(5)[[[0, 0], [1, 0], [2, 1], [3, 1]]]
    assert_array_equal(run(build, *arrays, replicas=4, placement=placement), expected)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_cache_is_written_row_by_row_without_a_copy(dtype):
    def step(x, positions, cache: popxl.TensorByRef):
        ops.dynamic_update_(cache, positions, x, [2], [1], True)
        return ops.dynamic_slice(cache, positions - 1, [2], [1], True) * 2, positions + 1

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros((3, 4, 1024, 64), dtype))
        inputs = load(np.zeros((3, 4, 1, 64), dtype))[1], load(np.int32([0] * 3))[1], cache
        store(ops.repeat(graph_of(step, *inputs), 8, *inputs)[0])
    assert scratch_bytes(ir) < cache.nelms // 2


def test_classes_are_drawn_as_often_as_their_probabilities_say():
    probabilities, draws = np.array([0.5, 0, 0.3, 0.19, 0.01]), 40_000
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities).astype("f")

    def build(seed, logits, huge):
        rows = (ops.broadcast_to(t, (draws, 5)) for t in (logits, huge))
        return [ops.random_categorical(seed, t) for t in rows]

    drawn = run(build, SEED, logits, np.full(5, 1e30, "f"))
    for classes, p in zip(drawn, (probabilities, np.full(5, 0.2)), strict=True):
        errors = np.bincount(classes, minlength=5) - draws * p
        assert (abs(errors) <= 4 * np.sqrt(draws * p * (1 - p))).all()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_long_row_is_sorted_stably_with_nan_highest(dtype):
    x = np.random.default_rng(0).normal(size=(2, 20_000)).astype(dtype)
    x[:, ::1000], x[:, 5::100], x[:, 7::100] = -np.nan, -0.0, 0.0
    keys = np.nan_to_num(x.astype(float), nan=99)
    results = run(lambda t: [*ops.sort(t), *ops.sort(t, descending=True)], x)
    for values, indices, sign in zip(results[::2], results[1::2], (1, -1), strict=True):
        assert_array_equal(indices, np.argsort(sign * keys, kind="stable"))
        assert_array_equal(values.astype("f"), np.take_along_axis(x, indices, 1).astype("f"))


def test_gradients_in_half_precision_are_summed_in_float32():
    def build(a, b, weight):
        return (
            ops.broadcast_to(a, (5000, 1)),
            ops.take_along_axis(b, popxl.constant(np.zeros(5000, "i"))),
            ops.rms_norm(popxl.constant(np.ones((5000, 1), np.float16)), weight, eps=0),
        )

    assert np.concatenate(gradients(build, *np.ones((3, 1), np.float16))).tolist() == [5000] * 3


@pytest.mark.long
def test_batch_norm_and_cross_entropy_follow_pytorch_in_half_precision():
    torch = pytest.importorskip("torch")
    generator = np.random.default_rng(0)
    x = generator.normal(3, 20, (64, 600)).astype(np.float16)
    scale, bias, mean, var = generator.uniform(1, 2, (4, 600)).astype("f")
    labels = np.where(np.arange(64) % 7, generator.integers(0, 600, 64), -100)

    def model(x, scale):
        y, *statistics = ops.batch_norm_training(x, scale, *map(popxl.constant, (bias, mean, var)))
        return ops.cross_entropy(y, popxl.constant(labels)), *statistics

    actual = run(lambda *ts: [*model(*ts), *gradients_of(model, *ts)], x, scale)
    ts = [torch.tensor(a, dtype=torch.float64) for a in (x, mean, var, scale, bias)]
    ts[0].requires_grad = ts[3].requires_grad = True
    y = torch.nn.functional.batch_norm(*ts, training=True)
    loss = torch.nn.functional.cross_entropy(y, torch.tensor(labels))
    loss.backward()
    expected = loss.detach(), ts[1], ts[2], ts[0].grad, ts[3].grad
    for ours, theirs in zip(actual, expected, strict=True):
        assert_allclose(ours, theirs, atol=2e-3 * float(theirs.abs().max()))


def test_the_gradient_of_batch_norm_does_not_need_the_statistics_that_a_step_overwrites():
    ir = popxl.Ir()
    with ir.main_graph:
        specs = [popxl.TensorSpec(shape, popxl.float32) for shape in [(4, 3, 5), *[(3,)] * 4]]
        graph = ir.create_graph(lambda *ts: ops.batch_norm_training(*ts), *specs)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:3])
    assert set(info.inputs[3:]) == set(graph.inputs[:2])


def test_numbers_take_the_dtype_of_the_tensors_beside_them():
    with popxl.Ir().main_graph:
        mask, halves = popxl.constant([True, False]), popxl.constant([1, 2], popxl.float16)
        assert ops.where(mask, np.float64(0), halves).dtype is popxl.float16
        assert ops.minimum(BFLOAT16.type(6), halves).dtype is popxl.float16
        both = [ops.where(mask, *pair).dtype for pair in [(0, -np.inf), (0, 1), (True, False)]]
        assert both == [popxl.float32, popxl.int32, popxl.bool]
        with pytest.warns(SurprisingValueWarning, match="becomes -inf"):
            ops.where(mask, halves, -1e9)


def t(*shape, dtype=popxl.float32):
    return ops.init(shape, dtype)


def ints(*shape):
    return t(*shape, dtype=popxl.int32)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.stack([t(2), t(3)]), "must have the same shape"),
        (lambda: ops.stack([t(2), ints(2)]), "different dtypes"),
        (lambda: ops.stack([t(2)], 2), "axis 2 is out of range"),
        (lambda: ops.broadcast_to(t(2, 1), (2,)), "cannot be broadcast to"),
        (lambda: ops.broadcast_to(t(1), (-1,)), "cannot be broadcast to"),
        (lambda: ops.take_along_axis(t(2, 3), ints(3)), "same number of axes"),
        (lambda: ops.take_along_axis(t(2, 3), ints(3, 3)), "broadcast along all but axis 1"),
        (lambda: ops.take_along_axis(t(2), t(2)), "not of an integer type"),
        (lambda: ops.sort(t()), "axis -1 is out of range"),
        (lambda: ops.rms_norm(t(2, 3), t(2)), "shape of the last axis"),
        (lambda: ops.batch_norm_training(t(1, 3), *[t(3)] * 4), "at least two values"),
        (lambda: ops.batch_norm_training(t(2, 3), *[t(3)] * 4, momentum=2), "between 0 and 1"),
        (lambda: ops.cross_entropy(t(2, 3), ints(3)), "without its last axis"),
        (lambda: ops.random_categorical(t(2), t(2)), "must be uint32 of shape"),
        (lambda: ops.random_categorical(popxl.constant(SEED), t(2, 0)), "no element to pick"),
        (lambda: ops.dynamic_slice(t(2, 5), ints(3), [1], [1], True), "for each row"),
    ],
)
def test_bad_operands_are_explained(build, message):
    ir = popxl.Ir()
    with pytest.raises(PopartError, match=message):
        with ir.main_graph:
            build()
        popxl.Session(ir)
