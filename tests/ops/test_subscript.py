import numpy as np
import pytest
import torch

import popart
import popxl
from popxl import ops
from tests.programs import PLACEMENTS, run

DATA = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.long
def test_basic_keys_mean_what_they_do_in_numpy():
    s = np.s_
    keys = [0, -1, np.int64(1), (), s[::-1], s[1, -1, 2], s[:, 5:], s[:, 2:0:-1, ::3], s[..., -1]]
    keys += [s[None, 0], s[0, ..., None, 1:], s[np.int8(-2), :, None], s[1, 2, 3, ...]]
    results = run(lambda x: [x[key] for key in keys], DATA)
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result, DATA[key], str(key), strict=True)


def test_integer_keys_gather_rows():
    index = np.array([[1, 0], [1, 1]])
    results = run(lambda x, key: [x[key], x[index], x[index.tolist()]], DATA, index.astype("u4"))
    for result in results:
        np.testing.assert_array_equal(result, DATA[index], strict=True)


@pytest.mark.parametrize("as_tensors", [True, pytest.param(False, marks=pytest.mark.long)])
def test_arrays_in_a_tuple_mean_what_they_do_in_numpy(as_tensors):
    s, i, j = np.s_, np.array([1, 0, 1]), np.array([[2], [0]])
    keys = [s[:, i], s[..., j], s[i, j], s[:, j, i], s[i, :, j], s[0, :, i], s[:, 0, i], s[i, 1:]]
    keys += [s[None, i, None, j], s[:, i, ..., j], s[::-1, np.array(1)], s[1, None, j], s[i, j, i]]
    keys += [s[:, [-1, 0]], s[[-2], (1, -3)], s[:, []], s[i, j, 4:], s[:, range(2)]]

    def build(x):
        def converted(part):
            is_converted = as_tensors and isinstance(part, np.ndarray)
            return ops.identity(popxl.constant(part, popxl.uint32)) if is_converted else part

        return [x[tuple(map(converted, key))] for key in keys]

    for key, result in zip(keys, run(build, DATA), strict=True):
        np.testing.assert_array_equal(result, DATA[key], str(key), strict=True)


def test_each_array_of_a_tuple_is_checked_against_its_own_axis():
    with pytest.raises(popart.exception, match="3.*axis 1"):
        run(lambda x, i: x[:, i, i], DATA, np.int32([0, 3]))


def test_the_gradient_of_repeated_indices_is_summed_in_float32():
    rows, columns = np.random.default_rng(0).integers(0, 2, (2, 5000))
    x = torch.tensor(DATA, requires_grad=True)
    x[rows, :, columns].sum().backward()

    def gradient(t):
        graph = popxl.gir().create_graph(lambda t: t[rows, :, columns].sum(), t)
        site, info = ops.call_with_info(graph, t), popxl.transforms.autodiff(graph)
        return ops.call(info.graph, ops.ones((), t.dtype), inputs_dict=info.inputs_dict(site))[0]

    half = popxl.bfloat16.as_numpy()
    np.testing.assert_array_equal(run(gradient, DATA.astype(half)), x.grad.numpy().astype(half))


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_replicas_index_a_large_shared_table_and_sum_its_gradient(placement):
    rng, half = np.random.default_rng(0), popxl.bfloat16.as_numpy()
    table = rng.normal(size=(300, 8, 500)).astype(half)
    rows, columns = rng.integers(0, 9, (2, 4, 2000)).astype(np.int32)

    def build(i, j):
        arguments = popxl.variable(table), i, j
        graph = popxl.gir().create_graph(lambda t, i, j: t[i, :, j], *arguments)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *arguments)
        ones = ops.ones((2000, 8), popxl.bfloat16)
        (grad,) = ops.call(info.graph, ones, inputs_dict=info.inputs_dict(site))
        return site.outputs[0], ops.collectives.replicated_all_reduce(grad)

    picked, grad = run(build, rows, columns, replicas=4, placement=placement)
    counts = np.zeros(table.shape)
    np.add.at(counts, (rows, slice(None), columns), 1)
    np.testing.assert_array_equal(picked, table[rows, :, columns])
    np.testing.assert_array_equal(grad[3], counts.astype(half))


def test_boolean_keys_zero_elements():
    rows, columns = np.array([[True], [False], [True]]), [True, False, False, True]
    by_rows, by_columns = run(lambda x, key: [x[key], x[columns]], DATA, rows)
    np.testing.assert_array_equal(by_rows, DATA * rows, strict=True)
    np.testing.assert_array_equal(by_columns, DATA * columns, strict=True)


@pytest.mark.parametrize("dtype", [popxl.int8, popxl.bool, popxl.float8_143, popxl.complex64])
def test_a_boolean_key_keeps_the_dtype(dtype):
    with popxl.Ir().main_graph:
        assert ops.init((2,), dtype)[[True, False]].dtype is dtype


@pytest.mark.parametrize(
    ("error", "keys"),
    [
        (
            TypeError,
            [True, np.True_, "a", 1.0, None, ..., [0.5], np.ones(1), np.s_[:0.5]],
        ),
        (TypeError, [(0, [1.0]), (0, [True] * 3), (0, "a"), (0, True)]),
        (IndexError, [2, -3, (0, 3), (0, 0, 0, 0), (..., 0, ...), ([0, 1], [0, 1, 2]), ([0],) * 4]),
        (ValueError, [np.s_[::0]]),
    ],
)
def test_bad_keys(error, keys):
    with popxl.Ir().main_graph:
        x = popxl.variable(DATA)
        for key in keys:
            with pytest.raises(error):
                x[key]
