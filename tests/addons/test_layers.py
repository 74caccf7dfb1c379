"""The layers, against those of PyTorch that `torch_mapping` takes their weights from."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import scipy.stats

import popxl
import popxl_addons as addons
from popxl.fp8_utils import host_fp8_mse_scale
from popxl_addons.layers import Conv2D, Embedding, GroupNorm, LayerNorm, Linear
from popxl_addons.layers.layer_norm_distributed import LayerNormDistributed
from popxl_addons.layers.linear_fp8 import LinearFP8
from popxl_addons.layers.linear_gq import LinearGQ
from tests.addons.against_torch import as_torch, assert_rounds_to, normal, torch
from tests.programs import load, run, store

nn = torch.nn


def spec(*shape, dtype=popxl.float32):
    return popxl.TensorSpec(shape, dtype)


def run_layer(layer, x, g, weights_for):
    """Return the layer's result, and by name the gradients of its inputs."""
    ir = popxl.Ir()
    with ir.main_graph:
        (x_stream, x_tensor), (g_stream, g_tensor) = load(x), load(g)
        factories, graph = layer.create_graph(x_tensor)
        required = [t for t in graph.graph.inputs if t.dtype.is_floating_point]
        backward = graph.autodiff(grads_required=required)
        variables = factories.init()
        site = graph.bind(variables).call_with_info(x_tensor)
        grads = backward.call(g_tensor, args=backward.grad_graph_info.inputs_dict(site))
        streams = [store(t) for t in (site.outputs[0], *grads)]
    with popxl.Session(ir, "cpu") as session:
        session.write_variables_data(weights_for(variables))
        outputs = session.run({x_stream: x, g_stream: g})
    y, *grads = (outputs[stream] for stream in streams)
    return y, dict(zip((t.name for t in required), grads, strict=True))


def with_random_weights(nn_layer, dtype):
    """Return a float64 copy of `nn_layer`, with weights that `dtype` holds exactly."""
    nn_layer = copy.deepcopy(nn_layer).double()
    for seed, parameter in enumerate(nn_layer.parameters()):
        parameter.data = as_torch(normal(*parameter.shape, seed=seed + 2).astype(dtype))
    return nn_layer


# The layer, its counterpart, the shape of the input, and how many times the result is rounded.
ROWS = {
    "Linear": (partial(Linear, 150), nn.Linear(200, 150), (4, 32, 200), 2),
    "Linear of a vector": (partial(Linear, 150, False), nn.Linear(200, 150, False), (200,), 1),
    "LayerNorm": (LayerNorm, nn.LayerNorm(200), (128, 200), 1),
    "GroupNorm": (partial(GroupNorm, 4, eps=0.1), nn.GroupNorm(4, 12, 0.1), (8, 12, 16, 17), 1),
    "Conv2D": (
        partial(Conv2D, 8, (3, 2), (2, 1), (1, 2, 1, 2), (1, 2), groups=2),
        nn.Conv2d(6, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        (4, 6, 32, 33),
        2,
    ),
    "Conv2D, padded to the same size": (
        partial(Conv2D, 8, 3, paddings="same_upper", bias=False),
        nn.Conv2d(6, 8, 3, padding="same", bias=False),
        (4, 6, 32, 33),
        1,
    ),
}
QUICK = ("Linear", "LayerNorm")


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "row", [pytest.param(row, marks=() if row in QUICK else pytest.mark.long) for row in ROWS]
)
def test_values_and_gradients(row, dtype):
    make, nn_layer, shape, roundings = ROWS[row]
    layer, nn_layer = make(), with_random_weights(nn_layer, dtype)
    x = normal(*shape).astype(dtype)
    inputs = {"x": as_torch(x).requires_grad_(), **dict(nn_layer.named_parameters())}
    expected = nn_layer(inputs["x"])
    g = normal(*expected.shape, seed=1).astype(dtype)
    expected.backward(as_torch(g))

    mapping = partial(layer.torch_mapping, nn_layer=nn_layer, dtype=popxl.dtype.as_dtype(dtype))
    y, grads = run_layer(layer, x, g, mapping)

    assert_rounds_to(y, expected, dtype, roundings)
    assert list(grads) == list(inputs)
    for name, grad in grads.items():
        is_transposed = name == "weight" and isinstance(layer, Linear)
        wanted = inputs[name].grad.T if is_transposed else inputs[name].grad.reshape(grad.shape)
        assert_rounds_to(grad, wanted, dtype, label=name)


def test_embedding():
    table = normal(208, 150).astype(np.float16)
    ids = np.random.default_rng(0).permutation(200).reshape(2, 100).astype(np.uint32)
    g = normal(2, 100, 150).astype(np.float16)
    weight = as_torch(table).requires_grad_()
    expected = nn.functional.embedding(as_torch(ids), weight)
    expected.backward(as_torch(g))
    y, grads = run_layer(Embedding(popxl.float16, 200, 150), ids, g, lambda v: {v.weight: table})
    assert_rounds_to(y, expected, np.float16)
    assert_rounds_to(grads["weight"], weight.grad, np.float16)


def test_shards_of_an_embedding_sum_to_the_whole():
    table = np.float32(normal(64, 3))
    ids = np.array([0, 31, 32, 39], np.int32)

    def build(shifted):
        layer = Embedding(popxl.float32, 40, 3, replica_grouping=popxl.gir().replica_grouping(2, 1))
        assert (layer.n_shards, layer.vocab_shard_size, list(layer.offsets)) == (2, 32, [0, 32])
        factories, graph = layer.create_graph(shifted)
        shards = popxl.variable(
            table.reshape(2, 32, 3), replica_grouping=factories.weight.replica_grouping
        )
        return graph.call(shifted, shards)

    (parts,) = run(build, np.stack([ids, ids - 32]), replicas=2)
    np.testing.assert_array_equal(parts.sum(0), table[ids])
    sizes = [Embedding.get_vocab_shard_size(*how) for how in [(16, 1), (17, 1), (50257, 4)]]
    assert sizes == [16, 32, 12576]


@pytest.mark.parametrize("stride", [pytest.param(None, marks=pytest.mark.long), 2])
def test_distributed_norm_gives_each_member_weights_of_its_own(stride):
    x, members = np.float32(normal(4, 5, 6)), [0, 2] if stride else [0, 1, 2, 3]

    def build(t):
        layer = LayerNormDistributed(stride and popxl.gir().replica_grouping(stride))
        factories, graph = layer.create_graph(t, eps=0.1)
        sharing = factories.weight.replica_grouping.assignment
        assert sharing == ([0, 0, 1, 1] if stride else [0, 1, 2, 3])
        return graph.bind(factories.init()).call(t)

    (y,) = run(build, x, replicas=4)
    whole = as_torch(np.concatenate(x[members], 1))
    expected = nn.functional.layer_norm(whole, whole.shape[1:], eps=0.1)
    assert_rounds_to(np.concatenate(y[members], 1), expected, np.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "dim"), [(np.float16, -1), pytest.param(np.float32, 0, marks=pytest.mark.long)]
)
def test_linear_with_weights_in_four_bits(dtype, dim):
    # Every group holds all sixteen levels, so compressing loses nothing.
    nn_layer = with_random_weights(nn.Linear(192, 128), dtype)
    nn_layer.weight.data = as_torch((np.arange(128)[:, None] * 3 + np.arange(192) * 5) % 16 / 8 - 1)
    x, g = normal(100, 192).astype(dtype), normal(100, 128).astype(dtype)

    def mapping(variables):
        return LinearGQ.torch_mapping(variables, nn_layer, popxl.dtype.as_dtype(dtype), 32, dim)

    y, grads = run_layer(LinearGQ(128, group_size=32, dim=dim), x, g, mapping)
    assert_rounds_to(y, nn_layer(as_torch(x)), dtype, 2)
    assert_rounds_to(grads["x"], as_torch(g) @ nn_layer.weight, dtype)
    assert list(grads) == ["x", "weight_decompression_scale", "weight_decompression_bias", "bias"]


def in_float8(array, metric, is_gradient=False):
    """Round `array` with the float8 types of PyTorch."""
    target = torch.float8_e5m2fnuz if is_gradient else torch.float8_e4m3fnuz
    if metric == "amax":
        scale = min(31, np.floor(np.log2(torch.finfo(target).max / float(np.abs(array).max()))))
    elif metric == "mse":
        scale = host_fp8_mse_scale(array, popxl.float8_152 if is_gradient else popxl.float8_143)[1]
    else:
        scale = 2
    factor = 2.0 ** (scale - 3 * is_gradient)
    return (as_torch(array) * factor).to(target).double() / factor


@pytest.mark.long
@pytest.mark.parametrize(
    ("metric", "dtype", "size"),
    [
        ("amax", np.float32, 1e-6),  # The sums of these scales are beyond 32.
        pytest.param("amax", np.float16, 1, marks=pytest.mark.long),
        pytest.param("mse", np.float16, 1, marks=pytest.mark.long),
        pytest.param("manual_scale", np.float32, 1, marks=pytest.mark.long),
    ],
)
def test_linear_in_float8(metric, dtype, size):
    def sample(*shape):
        return (np.sign(normal(*shape)) * (1 + np.abs(normal(*shape, seed=1)))).astype(dtype)

    x, g, weight = sample(2, 64, 200) * size, sample(2, 64, 150) * size, sample(200, 150)
    bias = sample(150) * size
    layer = LinearFP8(150, scale_metric=metric, scale=2)
    y, grads = run_layer(layer, x, g, lambda v: {v.weight: weight, v.bias: bias})

    x8, weight8, g8 = in_float8(x, metric), in_float8(weight, metric), in_float8(g, metric, True)
    product = (x8 @ weight8).numpy()
    assert y.dtype == dtype
    np.testing.assert_allclose(y, product.astype(dtype) + bias, rtol=1e-3, atol=1e-3 * size)
    assert_rounds_to(grads["x"], g8 @ weight8.T, dtype)
    assert_rounds_to(grads["weight"], x8.flatten(0, 1).T @ g8.flatten(0, 1), dtype)
    assert_rounds_to(grads["bias"], as_torch(g).sum((0, 1)), dtype)


def test_float8_layer_saves_its_operands_encoded():
    with popxl.Ir().main_graph:
        _, graph = LinearFP8(3, bias=False).create_graph(spec(2, 4))
        graph.autodiff()
    saved = [(t.shape, t.dtype.name) for t in graph.graph.outputs[1:]]
    assert saved == [((), "int32"), ((4, 3), "float8_143"), ((), "int32"), ((2, 4), "float8_143")]


def test_random_weights_are_those_of_scipy_from_the_second_draw_on():
    np.random.seed(0)
    draws = [scipy.stats.truncnorm.rvs(-2, 2, scale=0.02, size=(40, 30)) for _ in range(3)]
    np.random.seed(0)
    ir = popxl.Ir(2)
    with ir.main_graph:
        layer = Linear(30, replica_grouping=ir.replica_grouping(group_size=1))
        factories, _ = layer.create_graph(spec(1, 40))
    np.testing.assert_array_equal(factories.weight.next_data(), np.float32(draws[1:]))
    np.testing.assert_array_equal(factories.bias.next_data(), np.zeros((2, 30)))


@pytest.mark.parametrize(
    ("layer", "x", "op_count"),
    [
        (Linear(3), spec(2, 2, 4), 2),
        (Linear(3, bias=False), spec(4), 1),
        (Embedding(popxl.float32, 5, 4), spec(2, 2, dtype=popxl.int32), 1),
        (LayerNorm(), spec(2, 4), 1),
        (GroupNorm(2), spec(2, 4, 3), 1),
        (Conv2D(2, 1), spec(1, 1, 2, 2), 2),
    ],
)
def test_each_build_adds_only_the_named_ops(layer, x, op_count):
    for _ in range(2):
        with popxl.Ir().main_graph:
            _, graph = layer.create_graph(x)
        assert len(graph.graph._body.nodes) == op_count


def test_an_op_inside_a_layer_is_traced_to_the_line_that_used_the_layer():
    class Net(addons.Module):
        def build(self, x):
            self.norm = GroupNorm(3)
            return self.norm(x)

    def build(x):
        factories, graph = Net().create_graph(x)
        return graph.bind(factories.init()).call(x)

    where = f"test_layers.py:{inspect.unwrap(Net.build).__code__.co_firstlineno + 2}"
    with pytest.raises(popxl.errors.PoplibsError, match=where):
        run(build, np.ones((2, 4), np.float32))


def test_errors():
    with popxl.Ir().main_graph:
        for error, match, layer, x in [
            (ValueError, "axis of features", Linear(2), spec()),
            (ValueError, "takes a matrix", LayerNorm(), spec(1, 2, 3)),
            (ValueError, "channel axis", GroupNorm(1), spec(3)),
            (AssertionError, "images", Conv2D(2, 3), spec(3, 4, 4)),
            (ValueError, "2 equal groups", Conv2D(2, 3, groups=2), spec(1, 3, 4, 4)),
            (ValueError, "`group_size` is 0", LinearGQ(8), spec(1, 8)),
            (ValueError, "divides 6", LinearGQ(8, group_size=4, dim=0), spec(1, 6)),
            (ValueError, "`dim`", LinearGQ(8, group_size=4, dim=2), spec(1, 8)),
        ]:
            with pytest.raises(error, match=match):
                layer.create_graph(x)
        variables = Linear(2).create_graph(spec(1, 3))[0].init()
    for match, call in [
        ("scale_metric", lambda: LinearFP8(2, scale_metric="max")),
        ("between -31 and 31", lambda: LinearFP8(2, scale_metric="manual_scale", scale=32)),
        ("number or a pair", lambda: Conv2D(2, (1, 2, 3))),
        ("has no bias", lambda: Linear.torch_mapping(variables, nn.Linear(3, 2, bias=False))),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
