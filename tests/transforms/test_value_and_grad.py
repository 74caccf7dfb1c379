from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartError, SurprisingValueWarning
from tests.programs import load, run, store
from tests.transforms.against_torch import check, normal

Pair = namedtuple("Pair", "w b")


def test_a_nest_with_unused_leaves_and_closed_over_tensors():
    def loss(lib, p, x):
        hidden = lib.tanh(x @ p["first"].w + p["first"].b)
        return lib.sum(lib.function(lambda w: hidden @ w)(p["rest"][0][0]))

    params = {"rest": [(normal(4, 2),), normal(5)], "first": Pair(normal(3, 4), normal(4))}
    check(loss, params, normal(2, 3))


def test_aux_other_arguments_ties_and_updates():
    def build(x):
        calls, mean = popxl.variable(0), popxl.variable([0.0, 0.0])

        @popxl.function
        def observed(h):
            ops.add_(calls, popxl.constant(1))
            ops.var_updates.accumulate_moving_average_(mean, h, 0.5)
            return h

        def loss(p, power, *, rows):
            assert p["none"] is None
            total = ops.sum(observed(p["a"] * x) ** power)
            total += ops.sum(observed(p["b"])[rows])
            return total, {"half": total / 2, "note": "kept"}

        params = {"a": x, "none": None, "b": x}
        (value, aux), grads = popxl.value_and_grad(loss, has_aux=True)(params, 2, rows=[1, 1])
        assert (list(grads), grads["none"], aux["note"]) == (list(params), None, "kept")
        return value, aux["half"], grads["a"], grads["b"], calls, mean

    found = run(build, np.float32([1, 2]))
    assert [x.tolist() for x in found] == [21, 10.5, [2, 16], [0, 2], 2, [0.75, 2]]


@pytest.mark.long
def test_a_second_derivative_through_functions_and_scans():
    def loss(lib, w, xs):
        cell = lib.function(lambda h, x, w: lib.tanh(h @ w + x))

        def inner(v):
            last, ys = lib.scan(lambda h, x: (cell(h, x, v), h * x), xs[0], xs)
            return lib.sum(last) + lib.sum(ys * ys) + lib.sum(cell(last, last, w))

        value, grad = lib.value_and_grad(inner)(w * 0.5)
        return value + lib.sum(grad * grad)

    check(loss, normal(3, 3), normal(4, 2, 3))


@pytest.mark.long
@pytest.mark.parametrize("recompute", [False, True])
def test_additions_in_place_inside_functions_and_scans(recompute):
    def loss(lib, w, xs):
        seen = lib.sum(w) * 1

        def block(h, x):
            h = h @ w
            h += x
            return lib.tanh(h)

        def step(h, x):
            nonlocal seen
            h = lib.function(block, recompute=recompute)(h, x)
            seen += lib.sum(h)
            return h, h

        last, ys = lib.scan(step, xs[0], xs)
        return seen * lib.sum(last) + lib.sum(ys * xs)

    check(loss, normal(3, 3), normal(4, 2, 3))


@pytest.mark.long
def test_graphs_loops_and_branches_inside():
    def build(w, x):
        def count_up(y, total: popxl.TensorByRef, w):
            total += y
            return y * w

        def loss(w):
            ir, total = popxl.gir(), w * 0
            (y,) = ops.repeat(
                ir.create_graph(popxl.in_sequence()(count_up), x, x, w), 3, x, total, w
            )
            square = ir.create_graph(lambda t: t * t, y)
            return total + ops.conditional(w > 0, square, square, [y], [w])[0]

        return popxl.value_and_grad(loss)(w)

    w, x = 1.5, 2.0
    expected = x * (1 + w + w**2) + (x * w**3) ** 2, x * (1 + 2 * w) + 6 * x**2 * w**5
    np.testing.assert_allclose(run(build, w, x), expected)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (ml_dtypes.bfloat16, 3e-2)])
def test_half_precision(dtype, tolerance):
    def loss(lib, w, x):
        y = lib.tanh(x @ w)
        return lib.sum(y * y)

    arrays = normal(256, 128) / 16, normal(64, 256)
    check(loss, *(array.astype(dtype) for array in arrays), tolerance=tolerance)


def test_an_update_by_hand_needs_no_sequence_and_works_in_an_entry_point():
    ir = popxl.Ir()
    with ir.main_graph:
        used, unused = popxl.variable([1.0, 2.0]), popxl.variable(5.0)
        frozen = popxl.variable([3.0, 4.0], popxl.float8_143)
    with ir.entry_point("train"):
        stream, x = load(np.ones(2, np.float32))

        def loss(params):
            # It has no gradient, and needs none.
            scale = ops.pow2scale_cast_from_fp8(frozen, popxl.constant(0), popxl.float32)
            return ops.sum(params[0] * scale * x)

        value, grads = popxl.value_and_grad(loss)([used, unused])
        used -= grads[0]
        unused -= grads[1]
        output = store(value)
    with popxl.Session(ir) as session:
        assert session.run({stream: [1.0, 2.0]}, entry_point="train")[output] == 19
    assert [session.get_tensor_data(t).tolist() for t in (used, unused)] == [[-2, -6], 5]


def through_a_view(w):
    y = w * 2
    ops.add_(ops.slice_(y, 0, 1), popxl.constant(1.0))
    return ops.sum(y)


def onto_a_constant(w):
    total = popxl.constant(0.0)
    total += ops.sum(w)
    return total


def too_large(w):
    total = ops.sum(w)
    total += w
    return total


@pytest.mark.parametrize(
    ("f", "has_aux", "error", "message"),
    [
        (lambda w: w, False, TypeError, "must be a floating-point scalar"),
        (lambda w: ops.argmax(w), False, TypeError, "must be a floating-point scalar"),
        (lambda w: (ops.sum(w), w), False, TypeError, "has_aux=True"),
        (ops.sum, True, TypeError, r"must return `\(loss, aux\)`"),
        (ops.lamb_square, False, PopartError, "meant for optimizers"),
        (through_a_view, False, PopartError, "is a view or has one"),
        (onto_a_constant, False, PopartError, "has no effect on the constant"),
        (too_large, False, PopartError, "cannot be written into"),
    ],
)
def test_a_bad_function_leaves_nothing_behind(f, has_aux, error, message):
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable([1.0, 2.0])
        before = ir.listing()
        with pytest.raises(error, match=message):
            popxl.value_and_grad(f, has_aux)(w)
    assert ir.listing() == before


def test_bad_parameters():
    with popxl.Ir().main_graph:
        w, leaked = popxl.variable(1.0, name="w"), []
        with pytest.raises(TypeError, match=r"params\['n'\]\[0\].*only floating-point"):
            popxl.value_and_grad(lambda p: p["w"])({"w": w, "n": [popxl.variable(1)]})
        with pytest.raises(TypeError, match=r"`params\[1\]` is of type str"):
            popxl.value_and_grad(lambda p: p[0])([w, "w"])
        with pytest.warns(SurprisingValueWarning, match="gradient of 'w' is zero"):
            popxl.value_and_grad(lambda p: leaked.append(p) or w * 2)(w)
        with pytest.raises(ValueError, match="not in the current graph"):
            popxl.value_and_grad(lambda p: p * leaked[0])(w)
