import operator

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.errors import UndefinedValue
from popxl.tensor import Constant, HostTensor, Variable, host_tensor_types
from tests.programs import run

A = np.float32([[1, -7, 3], [4, 5, -6]])


@pytest.fixture
def main():
    with popxl.Ir().main_graph as graph:
        yield graph


def test_a_tensor_cannot_be_constructed():
    with pytest.raises(RuntimeError):
        popxl.Tensor()


def test_a_name_that_is_taken_gets_a_suffix_from_one_counter(main):
    names = [popxl.variable(0, name=name).name for name in ("w", "w", "v", "v", None, "")]
    assert names == ["w", "w__t0", "v", "v__t1", "t", "t__t2"]
    with main.ir.create_empty_graph("g"):
        first, second = popxl.constant(0, name="w"), popxl.constant(0, name="w")
    assert (first.name, first.scope, first.id) == ("w", "g_subgraph(0)", "g_subgraph(0)/w")
    assert second.name == "w__t3"


def test_equality_is_identity_not_elementwise(main):
    a, b = popxl.constant(1, name="a"), popxl.constant(1)
    assert (a == a, a == b, a == 1, a != b) == (True, False, False, True)
    assert {a: 1, b: 2}[main.get_tensor("a")] == 1


def test_tensors_of_two_irs_differ():
    tensors = []
    for _ in range(2):
        with popxl.Ir().main_graph:
            tensors.append(popxl.variable(1, name="w"))
    assert tensors[0] != tensors[1]


def test_properties(main):
    c = popxl.constant(A, popxl.float16, "c")
    assert repr(c) == "Constant[c popxl.dtypes.float16 (2, 3)]"
    assert (c.shape, c.meta_shape, c.rank, c.nelms, len(c)) == ((2, 3), (), 2, 6, 2)
    assert c.ir is main.ir
    assert c.spec == popxl.TensorSpec((2, 3), popxl.float16)
    assert c.strides() == A.astype("float16").strides
    assert c.strides((4, 5, 6)) == np.empty((4, 5, 6), "float16").strides
    scalar = popxl.variable(1)
    assert (scalar.shape, scalar.nelms, scalar.strides()) == ((), 1, ())
    assert scalar.in_sync_with_ipu
    for measure in (len, bool):
        with pytest.raises(ValueError, match="scalar"):
            measure(scalar)


def test_a_place_comes_from_the_producer_then_the_call_site_then_a_consumer(main):
    w = popxl.variable(A, name="w")
    for part in ("ipu", "tile_set"):
        with pytest.raises(UndefinedValue, match="'w'"):
            getattr(w, part)
    with popxl.ipu(1):
        y = w + w
    with popxl.ipu(2):
        graph = main.ir.create_graph(lambda x: -x, y)
    assert (w.ipu, y.ipu, graph.inputs[0].ipu) == (1, 1, 2)
    ops.call(graph, y)
    assert graph.inputs[0].ipu == 1
    assert y.copy_to_ipu(3).ipu == 3
    assert popxl.constant(A).copy_to_ipu(dst=2, src=0).ipu == 2


@pytest.mark.parametrize(("place", "word"), [(popxl.ipu(1), "IPUs"), (popxl.io_tiles(), "tile")])
def test_operands_must_be_in_one_place(main, place, word):
    here = ops.init((), popxl.float32, "here")
    with place:
        there = ops.init((), popxl.float32, "there")
    with pytest.raises(ValueError, match=f"'here'.*'there'.*{word}"):
        _ = here + there


def test_a_copy_leaves_its_source_where_it_was(main):
    w, local = popxl.variable(A), ops.init(A.shape, popxl.float32)
    with popxl.io_tiles():
        ops.io_tile_copy(w)
    v = popxl.variable(A)
    with popxl.ipu(1):
        v.copy_to_ipu(1, 0)
    assert ((w + local).tile_set, (v + local).ipu) == ("compute", 0)


def test_operators_take_host_data_on_either_side():
    b = np.float32([2, 3, -4])
    pairs = [(op, op) for op in (operator.add, operator.sub, operator.mul, operator.truediv)]
    pairs += [(operator.floordiv, np.floor_divide), (operator.mod, np.fmod)]

    def build(t):
        results = [r for op, _ in pairs for r in (op(t, b), op(b, t), op(2, t))]
        return [*results, t @ b, A.T @ t, t**2, 2**t, -t]

    expected = [r for _, op in pairs for r in (op(A, b), op(b, A), op(2, A))]
    expected += [A @ b, A.T @ A, A**2, 2**A, -A]
    for found, wanted in zip(run(build, A), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)


def test_host_data_is_cast_to_the_tensors_dtype():
    with pytest.warns(popxl.errors.SurprisingValueWarning, match="0.5 becomes 0"):
        halved, divided = run(lambda t: (t * 0.5, t / 2), np.int32([7, 8]))
    np.testing.assert_array_equal(halved, np.int32([0, 0]), strict=True)
    np.testing.assert_array_equal(divided, np.int32([3, 4]), strict=True)


def test_bit_operators_are_logical():
    found = run(lambda a, b: (a & b, a | b, ~a, 4 & a), np.int32([0, 1, 2]), np.int32([0, 2, 0]))
    np.testing.assert_array_equal(found, [[0, 1, 0], [0, 1, 1], [1, 0, 0], [0, 1, 1]])


def test_only_plus_equals_works_in_place():
    def build(t):
        same = other = t
        same += 1
        other *= 10
        assert same is t
        return t, other

    np.testing.assert_array_equal(run(build, A), [A + 1, (A + 1) * 10])


@pytest.mark.parametrize(
    "misuse",
    [
        iter,
        operator.pos,
        lambda t: 1 in t,
        lambda t: t ^ t,
        lambda t: t << 1,
        lambda t: operator.setitem(t, 0, 1),
        lambda t: t + None,
        lambda t: t + "1",
        popxl.constant,
    ],
)
def test_what_a_tensor_does_not_do(main, misuse):
    with pytest.raises(TypeError):
        misuse(popxl.variable(A))


def test_bad_operands(main):
    w = popxl.variable(A, name="w")
    with pytest.raises(ValueError, match="no elements"):
        _ = w + np.zeros(0)
    with pytest.raises(popart.popart_exception, match="float16"):
        _ = w + popxl.constant(A, popxl.float16)
    with main.ir.create_empty_graph(), pytest.raises(ValueError, match="'w'.*the main graph"):
        _ = w + 1


def test_methods_forward_to_ops():
    def build(t):
        copies = t.T, t.transpose((1, 0)), t.reshape((3, 2)), t.flatten(), t.detach()
        views = t.T_, t.transpose_((1, 0)), t.reshape_((3, 2)), t.flatten_(), t.detach_()
        t += 1
        return *copies, *views

    expected = [r for a in (A, A + 1) for r in (a.T, a.T, a.reshape(3, 2), a.ravel(), a)]
    for found, wanted in zip(run(build, A), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_methods_mean_what_they_do_in_numpy():
    def methods(x):
        reductions = x.sum(), x.mean(1), x.max((0, 2), keepdims=True), x.min(axis=-1)
        return *reductions, x.astype(np.int8), x.mT, x.reshape(4, -1), x.reshape(12), abs(x)

    x = np.stack([A, 2 * A])
    for found, wanted in zip(run(methods, x), methods(x), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    with popxl.Ir().main_graph:
        t = popxl.constant(x)
        assert (t.ndim, t.reshape_(3, 4).shape, t.reshape(shape=[12]).shape) == (3, (3, 4), (12,))
        with pytest.raises(ValueError, match="two axes"):
            _ = t.flatten().mT


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (ValueError, "step that is not 0", lambda: ops.arange(0, 5, 0)),
        (ValueError, "finite", lambda: ops.arange(np.inf)),
        (ValueError, "299, which uint8 cannot", lambda: ops.arange(300, dtype=popxl.uint8)),
        (ValueError, "0.5, which int32 cannot", lambda: ops.arange(0, 1.2, 0.5, popxl.int32)),
        (TypeError, "`stop` must be a real", lambda: ops.arange(popxl.constant(3))),
        (TypeError, "cannot count in", lambda: ops.arange(2, dtype=popxl.bool)),
        (ValueError, "negative", lambda: ops.zeros(-1)),
        (TypeError, "sequence of ints", lambda: ops.ones(2.0)),
        (popart.popart_exception, "two axes", lambda: ops.tril(ops.ones(3))),
    ],
)
def test_bad_ranges_fills_and_triangles(main, error, message, build):
    with pytest.raises(error, match=message):
        build()


def test_diag():
    matrices = [np.arange(r * c, dtype="int32").reshape(r, c) for r, c in [(3, 3), (2, 4), (4, 2)]]
    for found, matrix in zip(
        run(lambda *ts: [t.diag() for t in ts], *matrices), matrices, strict=True
    ):
        np.testing.assert_array_equal(found, np.diag(matrix), strict=True)
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="matrix"):
        popxl.constant([1]).diag()


@pytest.mark.parametrize(("make", "kind"), [(popxl.variable, Variable), (popxl.constant, Constant)])
def test_the_dtype_of_data(main, make, kind):
    assert type(make(1)) is kind
    inferred = [make(data).dtype for data in (1, 1.0, True, [])]
    assert inferred == [popxl.int32, popxl.float32, popxl.bool, popxl.float32]
    assert make(1, downcast=False).dtype is make(1, popxl.int64).dtype is popxl.int64
    assert make(A, popxl.float8_152, log2_scale=1).dtype is popxl.float8_152
    with pytest.raises(RuntimeError):
        make(A, log2_scale=0)


def test_only_a_variable_infers_float8(main):
    encoded = popxl.utils.to_numpy(A, popxl.float8_143)
    assert popxl.variable(encoded).dtype is popxl.float8_143
    with pytest.raises(TypeError, match="dtype"):
        popxl.constant(encoded)


def test_data_is_copied_at_creation():
    def build():
        data = A.copy()
        tensors = popxl.constant(data), popxl.variable(data)
        data[:] = 0
        return tensors

    np.testing.assert_array_equal(run(build), [A, A])


def test_inputs_and_outputs(main):
    outside = popxl.constant(1)
    with main.ir.create_empty_graph() as graph:
        x = popxl.graph_input([np.int64(2)], popxl.int8, "x", meta_shape=[4])
        assert popxl.graph_output(x) is None
        popxl.graph_output(x)
        with pytest.raises(ValueError):
            popxl.graph_output(outside)
        with pytest.raises(TypeError):
            popxl.graph_output(1)
        with pytest.raises(ValueError, match="negative"):
            popxl.graph_input((-1,), popxl.int8)
        with pytest.raises(TypeError, match="shape"):
            popxl.graph_input(3, popxl.int8)
    assert (graph.inputs, graph.outputs) == ((x,), (x, x))
    assert repr(x.spec) == "TensorSpec(shape=(2,), dtype=popxl.dtypes.int8, meta_shape=(4,))"


def test_a_spec_is_a_read_only_mapping(main):
    spec = popxl.TensorSpec((2,), popxl.half, (3,))
    assert list(spec.items()) == [("shape", (2,)), ("dtype", popxl.half), ("meta_shape", (3,))]
    assert hash(spec) == hash(spec.to_tuple())
    assert spec != popxl.TensorSpec((2,), popxl.half)
    assert ops.init(**spec).spec == spec
    with pytest.raises(TypeError):
        spec["shape"] = ()


def test_the_by_ref_marker_is_not_a_class():
    with pytest.raises(TypeError):
        popxl.TensorByRef()
    with pytest.raises(TypeError):
        isinstance(1, popxl.TensorByRef)


def test_host_tensor_types_include_torch():
    torch = pytest.importorskip("torch")
    assert all(isinstance(data, host_tensor_types) for data in (A, [1], torch.ones(1)))
    assert not isinstance(1, host_tensor_types)
    assert np.ndarray in HostTensor.__args__
