"""The edge rules of indexing, norms and losses that a row of the table cannot state."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops.negative_log_likelihood import REDUCTION_MAP
from tests.ops.rows import indexing
from tests.ops.rows.norms_and_losses import group_norm
from tests.ops.table import sample
from tests.programs import run, store


def gradient(function, g, t, *others):
    """Return the gradient of `t`, inside a graph that is being built."""
    graph = popxl.gir().create_graph(function, t, *others)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    site = ops.call_with_info(graph, t, *others)
    return ops.call(info.graph, g, inputs_dict=info.inputs_dict(site))[0]


def test_out_of_range_gather_is_zero_even_beside_nan():
    table = np.array([np.nan, 1, np.inf], np.float32)
    actual = run(lambda *ts: ops.gather(*ts, zero_OOR=True), table, np.array([-1, 3, 1], np.int32))
    np.testing.assert_array_equal(actual, [0, 0, 1])


def test_integers_are_differentiated_like_floats():
    def build(g, t, indices):
        return gradient(lambda t, indices: ops.gather(t, indices), g, t, indices)

    actual = run(build, *np.array([[1, 2, 4], [0, 0, 0], [2, 0, 2]], np.int32))
    np.testing.assert_array_equal(actual, np.array([2, 0, 5], np.int32), strict=True)


def test_onehot_reads_the_first_value_of_a_variable():
    with popxl.Ir().main_graph:
        y = ops.onehot(popxl.constant([0, 1]), popxl.variable([5]), popxl.constant([0.0, 1.0]), 0)
    assert y.shape == (5, 2)


@pytest.mark.long
def test_each_folded_replica_uses_its_own_indices():
    t, values, indices = sample((2, 4, 3)), sample((2, 3, 3)), sample((2, 3, 3), np.int32, 0, 3)
    starts = np.array([1, 0], np.int32)

    def build(module, t, values, indices, start):
        return [
            module.scatter(t, indices, values),
            module.scatter_reduce(values, indices, "max", t),
            module.dynamic_slice(t, start, [0], [2], True),
            module.dynamic_update(t, start, values, [0], [3], True),
        ]

    arrays = t, values, indices, starts
    actual = run(lambda *tensors: build(ops, *tensors), *arrays, replicas=2, placement="folded")
    for replica in range(2):
        expected = build(indexing, *(array[replica] for array in arrays))
        for result, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(result[replica], wanted)


def test_strided_channel_groups_follow_the_option_even_if_it_is_set_late(tmp_path):
    x, ones, zeros = sample((2, 6, 3)), np.ones(6, np.float32), np.zeros(6, np.float32)

    def normalised(strided):
        ir = popxl.Ir()
        with ir.main_graph:
            stream = store(ops.group_norm(*map(popxl.variable, (x, ones, zeros)), 2))
        options = ir.options
        options.groupNormStridedChannelGrouping = strided
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        with popxl.Session(ir, "cpu") as session:
            return session.run()[stream]

    by_group = [0, 2, 4, 1, 3, 5]
    np.testing.assert_allclose(normalised(False), group_norm(x, ones, zeros, 2), atol=1e-5)
    expected = group_norm(x[:, by_group], ones, zeros, 2)
    np.testing.assert_allclose(normalised(True)[:, by_group], expected, atol=1e-5)


def test_norm_saves_a_mean_and_an_inverse_deviation_for_each_group():
    x = sample((3, 4, 2))

    def build(*tensors):
        graph = popxl.gir().create_graph(lambda t, w, b: ops.group_norm(t, w, b, 2), *tensors)
        popxl.transforms.autodiff(graph)
        return ops.call(graph, *tensors)[1:]

    mean, inverse_std = run(build, x, sample((4,)), sample((4,)))
    np.testing.assert_allclose(mean, x.reshape(6, 4).mean(1), atol=1e-6)
    np.testing.assert_allclose(inverse_std, (x.reshape(6, 4).var(1) + 1e-5) ** -0.5, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "log_floor", "division_floor"),
    [(np.float32, 1e-7, 1e-10), (np.float16, 6.104e-5, 6.104e-5)],
)
def test_nll_loss_keeps_a_probability_away_from_zero(dtype, log_floor, division_floor):
    def loss(probs, labels):
        return ops.nll_loss(probs, labels)

    def build(g, probs, labels):
        return loss(probs, labels), gradient(loss, g, probs, labels)

    value, slope = run(build, dtype(1), np.array([0, 1], dtype), np.int32(0))
    np.testing.assert_allclose(value, -np.log(log_floor), 1e-3)
    np.testing.assert_allclose(slope, [-1 / division_floor, 0], 1e-3)


def test_negative_ignore_index_matches_unsigned_labels():
    labels = np.array([-100, 1]).astype(np.uint32)
    actual = run(lambda p, y: ops.nll_loss(p, y, -100), np.full((2, 2), 0.5, np.float32), labels)
    np.testing.assert_allclose(actual, np.log(2), 1e-6)


def test_reductions_map_to_their_popart_names():
    names = {key: reduction.name for key, reduction in REDUCTION_MAP.items()}
    assert names == {"mean": "Mean", "sum": "Sum", "none": "NoReduction"}


@pytest.mark.long
def test_the_loss_with_its_gradient_takes_labels_of_any_shape():
    probs = np.random.default_rng(0).dirichlet(np.ones(4), 6).astype(np.float32)
    labels, scales = np.int32([[0, 3, 1], [2, 2, 0]]), np.float32([[1, 2, 3], [4, 5, 6]])

    def build(probs, labels, scales):
        return [
            *ops.nll_loss_with_softmax_grad(probs, labels, ignore_index=0),
            *ops.nll_loss_with_softmax_grad(probs, labels, scales, reduction="none"),
            *ops.nll_loss_with_softmax_grad(probs.reshape((3, 2, 4)), labels.flatten()),
        ]

    losses = -np.log(probs[range(6), labels.ravel()])
    errors, counted = probs - np.eye(4)[labels.ravel()], labels.ravel() != 0
    expected = [
        *(losses[counted].mean(), errors * counted[:, None] / 4),
        *(losses.reshape(2, 3), errors * scales.reshape(6, 1)),
        *(losses.mean(), errors.reshape(3, 2, 4) / 6),
    ]
    for result, wanted in zip(run(build, probs, labels, scales), expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-4)
