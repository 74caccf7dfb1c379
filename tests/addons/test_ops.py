"""The ops that involve one replica."""

import importlib

import numpy as np
import pytest
import scipy.sparse

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl_addons.ops import cross_entropy, cross_entropy_with_grad
from popxl_addons.ops.cross_entropy_sharded_wr_loss import cross_entropy_sharded_wr_loss
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress
from popxl_addons.ops.linear_layout import linear_layout
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants, trig_tables
from popxl_addons.ops.static_sparse_ops import dense_const_sparse_matmul, random_sparse
from tests.addons.against_torch import Row, as_torch, check, normal, torch, with_gradients
from tests.ops.table import BFLOAT16
from tests.programs import run

F = torch.nn.functional
LOGITS = normal(128, 200)
LABELS = np.random.default_rng(0).integers(0, 200, 128).astype(np.uint32)
PACKED = np.random.default_rng(0).integers(0, 2**16, (96, 8, 8)).astype(np.uint16)
SPARSE = np.round(normal(200, 150) * 4) / 4 * (normal(200, 150, seed=2) > 1)


def rotated(t, sin, cos):
    """GPT-J's formula, for as many features as the tables cover."""
    sin, cos = (table[..., None, :].repeat_interleave(2, -1) for table in (sin, cos))
    x, rest = t[..., : sin.shape[-1]], t[..., sin.shape[-1] :]
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return torch.cat([x * cos + swapped * sin, rest], -1)


def decompressed(packed, scale, bias):
    codes = torch.stack([packed // 16**place % 16 for place in (3, 2, 1, 0)], -1).flatten(-2)
    return (codes * scale.reshape(96, 8, 1) + bias.reshape(96, 8, 1)).flatten(1)


ROWS = [
    Row(
        "cross_entropy",
        lambda x, labels: cross_entropy(x, labels, int(LABELS[0]), "sum"),
        lambda x, labels: F.cross_entropy(x, labels, ignore_index=LABELS[0], reduction="sum"),
        [LOGITS, LABELS],
        slack=3,
    ),
    Row(
        "cross_entropy_with_grad, the loss",
        lambda x, labels: cross_entropy_with_grad(x, labels, 64)[0],
        F.cross_entropy,
        [LOGITS, LABELS],
        wrt=(),
        slack=10,
    ),
    Row(
        "cross_entropy_with_grad, the gradient",
        lambda x, labels: cross_entropy_with_grad(x, labels, 64, int(LABELS[0]))[1],
        lambda x, labels: torch.func.grad(F.cross_entropy)(x, labels, ignore_index=LABELS[0]) * 64,
        [LOGITS, LABELS],
        wrt=(),
        slack=2,
    ),
    Row(
        "cross_entropy_sharded_wr_loss",
        lambda a, b, labels: cross_entropy_sharded_wr_loss([a, b], [labels, labels], [1, 0]),
        lambda a, b, labels: F.cross_entropy(torch.cat([a, b], 1), labels, reduction="none"),
        [LOGITS[:, :70], LOGITS[:, 70:], LABELS],
        wrt=(0, 1),
    ),
    Row("linear_layout", linear_layout, lambda t: t, [LOGITS]),
    Row(
        "dense_const_sparse_matmul",
        lambda lhs: dense_const_sparse_matmul(lhs, scipy.sparse.csr_matrix(SPARSE), 150),
        lambda lhs: lhs @ as_torch(SPARSE),
        [LOGITS[None]],
    ),
    Row(
        "group_quantize_decompress",
        group_quantize_decompress,
        decompressed,
        [PACKED, normal(96, 8, 1), normal(96, 8, 1, seed=2)],
        wrt=(1, 2),
    ),
    Row(
        "group_quantize_decompress, transposed",
        lambda t, scale, bias: group_quantize_decompress(t, scale, bias, dim=0),
        lambda *operands: decompressed(*operands).T,
        [PACKED, normal(96, 8), normal(96, 8, seed=2)],
        wrt=(1, 2),
    ),
]


@pytest.mark.long
def test_values_and_gradients():
    check(ROWS, [np.float16])


@pytest.mark.long
def test_values_and_gradients_in_other_dtypes():
    check(ROWS, [np.float32, BFLOAT16])


@pytest.mark.parametrize(
    ("dtype", "table_shape", "rotary_dim"),
    [
        ("float32", (64, 16), 32),
        ("float16", (3, 64, 24), None),
        pytest.param("float32", (1, 64, 24), 0, marks=pytest.mark.long),
        pytest.param("bfloat16", (1, 4), 8, marks=pytest.mark.long),
    ],
)
def test_rotary_embedding_has_the_bits_of_pytorch(dtype, table_shape, rotary_dim):
    shapes = [(3, 64, 4, 48)] * 2 + [table_shape] * 2
    numpy_dtype = popxl.dtype.from_name(dtype).as_numpy()
    arrays = [normal(*shape, seed=i).astype(numpy_dtype) for i, shape in enumerate(shapes)]
    g, t, sin, cos = (as_torch(array).to(getattr(torch, dtype)) for array in arrays)
    y = rotated(t.requires_grad_(), sin, cos)

    def build(t, sin, cos):
        return rotary_pos_embed(t, sin, cos, rotary_dim)

    actual = run(lambda *tensors: with_gradients(build, [0], *tensors), *arrays)
    for result, expected in zip(actual, [y, *torch.autograd.grad(y, t, g)], strict=True):
        np.testing.assert_array_equal(result.astype(np.float32), expected.detach().float())


def test_rotary_embedding_saves_only_the_tables():
    specs = [popxl.TensorSpec(shape, popxl.float32) for shape in [(1, 2, 3, 4), (2, 2), (2, 2)]]
    graph = popxl.Ir().create_graph(rotary_pos_embed, *specs)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    assert {t.name for t in info.inputs[1:]} == {"sin", "cos"}


def test_trig_tables_follow_pytorch_in_float32_and_are_rounded_once_to_float16():
    angles = torch.outer(torch.arange(2048.0), 1 / 10000 ** (torch.arange(0, 64, 2) / 64))
    tables = trig_tables(2048, 64)
    halves = run(lambda: trig_table_constants(2048, 64, dtype=popxl.float16))
    for table, half, expected in zip(tables, halves, [angles.sin(), angles.cos()], strict=True):
        assert (table.dtype, half.dtype) == (np.float32, np.float16)
        np.testing.assert_allclose(table, expected, rtol=0, atol=2e-7)
        np.testing.assert_array_equal(half, table.astype(np.float16))


def test_grad_reduce_square_add_works_in_float32():
    grad = (normal(200, 200) * 1000).astype(np.float16)

    def build(t, half, whole):
        return [grad_reduce_square_add(t, scale) for scale in (1024, half, whole)]

    for result in run(build, grad, np.float16(1024), np.int32([1024])):
        assert (result.shape, result.dtype) == ((), np.float32)
        np.testing.assert_allclose(result, np.sum((grad.astype(float) / 1024) ** 2), rtol=1e-6)


def test_blocks_on_several_ipus_get_their_gradients_there():
    with popxl.Ir().create_empty_graph() as graph:
        blocks, labels = [], []
        for ipu in (2, 1):
            with popxl.ipu(ipu):
                blocks.append(ops.relu(popxl.graph_input((3, 4), popxl.float32)))
                labels.append(ops.init((3,), popxl.int32))
        popxl.graph_output(cross_entropy_sharded_wr_loss(blocks, labels))
    assert graph.outputs[0].ipu == 2
    assert [grad.ipu for grad in popxl.transforms.autodiff(graph).graph.outputs] == [2, 1]


def test_random_sparse_draws_from_the_global_generator_and_works_in_place():
    np.random.seed(0)
    dropped = np.random.binomial(1, 0.75, (9, 7))
    np.random.seed(0)
    dense = np.ones((9, 7))
    assert random_sparse(dense, 0.25) is dense
    np.testing.assert_array_equal(dense, 1 - dropped)
    assert random_sparse(np.ones((2, 2)), 0).tolist() == [[1, 0], [0, 0]]


def test_inner_import_paths_resolve():
    for outer, inner in [("replicated_all_reduce_TP",) * 2, ("rotary_pos_embed",) * 2]:
        module = importlib.import_module(f"popxl_addons.ops.{outer}")
        assert importlib.import_module(f"popxl_addons.ops.{outer}.{inner}") is module
    assert module.rotary_pos_embed is rotary_pos_embed


def test_errors_while_building():
    def ones(*shape, dtype=popxl.float32):
        return popxl.graph_input(shape, dtype)

    wr_loss, csr = cross_entropy_sharded_wr_loss, scipy.sparse.csr_matrix(np.eye(4))
    ir = popxl.Ir()
    with ir.create_empty_graph():
        x, t, labels = ones(3, 4), ones(1, 3, 2, 4), ones(3, dtype=popxl.int32)
        half, packed = ones(3, 4, dtype=popxl.float16), ones(3, 4, 2, dtype=popxl.uint16)
        for error, match, call in [
            (ValueError, "infer the IPUs", lambda: wr_loss([ones(3, 4)], [labels])),
            (ValueError, "1 and 2", lambda: wr_loss([x], [labels, labels])),
            (ValueError, "`ipus` has 2", lambda: wr_loss([x], [labels], [0, 1])),
            (PopartError, "dtypes", lambda: wr_loss([x, half], [labels, labels], [0, 1])),
            (PopartError, "shapes", lambda: wr_loss([x, ones(2, 4)], [labels, labels], [0, 1])),
            (AssertionError, "axes", lambda: rotary_pos_embed(x, x, x)),
            (AssertionError, "axes", lambda: rotary_pos_embed(t, x, t)),
            (PopartError, "pairs", lambda: rotary_pos_embed(t, x, x, 3)),
            (NotImplementedError, "matrix", lambda: group_quantize_decompress(x, x, x)),
            (ValueError, "each group", lambda: group_quantize_decompress(packed, x, ones(3))),
            (ValueError, "each group", lambda: group_quantize_decompress(packed, x.T, x)),
            (
                PopartError,
                "each group",
                lambda: group_quantize_decompress(packed, ones(3, 4, 2), x),
            ),
            (ValueError, "`dim`", lambda: group_quantize_decompress(packed, x, x, 2)),
            (RuntimeError, "float16", lambda: dense_const_sparse_matmul(labels, csr, 4)),
            (TypeError, "CSR", lambda: dense_const_sparse_matmul(x, csr.tocsc(), 4)),
            (ValueError, "column 3", lambda: dense_const_sparse_matmul(x, csr, 3)),
            (ValueError, "not be 0", lambda: grad_reduce_square_add(x, 0)),
            (ValueError, "scalar", lambda: grad_reduce_square_add(x, x)),
        ]:
            with pytest.raises(error, match=match):
                call()
    with pytest.raises(PopartError, match="meant for optimizers"):
        popxl.transforms.autodiff(ir.create_graph(grad_reduce_square_add, x, 2))


@pytest.mark.parametrize(
    ("table", "match"),
    [(np.ones((3, 4), np.float32), "broadcast to"), (np.ones((3, 2), np.float16), "dtypes")],
)
def test_tables_that_do_not_fit_fail_to_compile(table, match):
    with pytest.raises(PopartError, match=match):
        run(rotary_pos_embed, np.ones((1, 3, 2, 4), np.float32), table, table)
