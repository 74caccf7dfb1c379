"""Holds what the ops declare to the hoisting of sums against arithmetic.

A wrong declaration gives wrong values only with folded replicas, where no test of the op looks.
The graphs of the table's cases and of their gradients are evaluated node by node, with no Session.
"""

import functools
import itertools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl._build.emit import emit
from popxl.core.gradient import STOP, by_hand
from popxl.core.op import Op, Spec
from popxl.lowering.functionalise import loops
from popxl.lowering.replicas import widening
from popxl.lowering.replicas.linearity import LINEAR, SUMMED, linear_in, linear_operands
from popxl.ops._shared.rules import same_as_input
from tests.ops.table import Case, Gradient, Row, sample
from tests.ops.test_table import (
    ROWS,
    differentiate,
    graph_of,
    is_differentiable,
    operands_with_gradient,
    popxl_dtype,
)

PRODUCTS = (ops.matmul, ops.einsum, ops.conv, ops.conv_transpose, ops.gather)


def is_inexact(array):
    return jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype.itemsize > 1


class Example:
    """One case of a row, with its gradient if it has one."""

    def __init__(self, row, case):
        self.operands = [a.view(popxl_dtype(a)._native) for a in case.operands]
        self.graph = graph_of(popxl.Ir(), row, case)
        self.nodes = list(self.graph._body.nodes)
        self.backward = None
        ends = [
            self.graph.outputs[0],
            *(self.graph.inputs[i] for i in operands_with_gradient(row, case)),
        ]
        if is_differentiable(row) and all(t.dtype.is_floating_point for t in ends):
            self.backward = differentiate(self.graph, row, case)
            self.nodes += self.backward.graph._body.nodes

    def evaluate(self):
        """Yield each node with the arrays of its operands."""
        known = {t._value: a for t, a in zip(self.graph.inputs, self.operands, strict=True)}
        sources = {}
        if self.backward:
            pairs = zip(self.backward.graph.inputs, self.backward.inputs, strict=True)
            (grad, _), *saved = [(inner._value, outer._value) for inner, outer in pairs]
            known[grad], sources = noise(grad.shape, grad.dtype._native), dict(saved)
        for node in self.nodes:
            values = [sources.get(value, value) for value in node.inputs]
            arrays = [jnp.asarray(known.get(value, value.data)) for value in values]
            yield node, arrays
            results = node.op.compute(*arrays, **node.attrs)
            results = results if isinstance(results, tuple | list) else [results]
            known.update(zip(node.outputs, results, strict=False))


def noise(shape, dtype):
    return jnp.asarray(sample(shape, dtype))


def linearity_claims(node, arrays):
    """Yield `f(a + b)` and `f(a) + f(b)` for each set of operands that is declared linear."""
    for chosen in linear_operands(node.op, len(arrays), node.attrs):
        if not all(is_inexact(arrays[i]) for i in chosen):
            continue

        def f(replaced):
            return node.op.compute(*(dict(enumerate(arrays)) | replaced).values(), **node.attrs)

        a, b = ({i: noise(arrays[i].shape, arrays[i].dtype) for i in chosen} for _ in "ab")
        yield f"linear in {chosen}", f({i: a[i] + b[i] for i in chosen}), f(a) + f(b)


def shortcut_claims(node, arrays):
    """Yield the shortcut and the sum over two replicas, for each way in which they can differ."""
    if not (shortcut := SUMMED.get(node.op)):
        return
    others = [jnp.flip(x) * 0.75 if is_inexact(x) else jnp.flip(x) for x in arrays]
    for varying in itertools.product([False, True], repeat=len(arrays)):
        second = [y if flag else x for x, y, flag in zip(arrays, others, varying, strict=True)]
        both = [
            jnp.stack([x, y]) if flag else x
            for x, y, flag in zip(arrays, second, varying, strict=True)
        ]
        if any(varying) and (total := shortcut(varying, *both, **node.attrs)) is not None:
            terms = [node.op.compute(*replica, **node.attrs) for replica in (arrays, second)]
            yield f"summed with {varying} varying", total, terms[0] + terms[1]


def check(row, cases, claims):
    """Check the claims of the nodes of `cases`, and return the ops that made any."""
    labels = []

    def both_sides():
        sides = []
        for case in cases:
            example = Example(row, case)
            if not any(node.op in LINEAR or node.op in SUMMED for node in example.nodes):
                continue
            for node, arrays in example.evaluate():
                types = [value.dtype._native for value in (*node.inputs, *node.outputs)]
                epsilon = max(
                    (float(jnp.finfo(t).eps) for t in types if is_inexact(np.empty(0, t))),
                    default=0,
                )
                for claim, *pair in claims(node, arrays):
                    if is_inexact(pair[0]):
                        labels.append(
                            (node.op, f"`{node.name}` is not {claim} for {case}", epsilon)
                        )
                        sides.append(pair)
        return sides

    with jax.enable_x64(True):
        traced = jax.jit(both_sides).trace()
        options = {"xla_backend_optimization_level": 0}
        results = traced.lower().compile(options)() if labels else []
    for (_, label, epsilon), (actual, expected) in zip(labels, results, strict=True):
        assert actual.shape == expected.shape, label
        actual, expected = np.asarray(actual, complex), np.asarray(expected, complex)
        is_finite = np.isfinite(expected)
        tolerance = min(64 * epsilon, 0.05) * np.abs(expected[is_finite]).max(initial=1)
        np.testing.assert_allclose(
            actual[is_finite], expected[is_finite], 0, tolerance, err_msg=label
        )
    return {op for op, *_ in labels}


@pytest.mark.long
def test_the_first_cases_reach_every_declared_op_and_it_is_linear():
    modules = [module for name, module in sys.modules.items() if name.startswith("popxl.")]
    defined = {op for module in modules for op in vars(module).values() if isinstance(op, Op)}
    declared = {op for op in defined if op in LINEAR or op in SUMMED}
    reached = set().union(*(check(row, row.cases[:1], linearity_claims) for row in ROWS))
    assert declared
    # No public op makes these, so they are tried below.
    assert declared - reached == {widening.convert, loops._stack_row, loops._empty_stack}


def test_the_conversion_that_the_passes_insert_is_linear():
    node = SimpleNamespace(op=widening.convert, attrs={"dtype": popxl.float32})
    ((_, actual, expected),) = linearity_claims(node, [noise((64,), np.float16)])
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_the_stacks_that_the_passes_insert_are_linear():
    arrays = [noise((3, 5), np.float32), jnp.uint32(1), noise((5,), np.float32)]
    node = SimpleNamespace(op=loops._stack_row, attrs={})
    ((_, actual, expected),) = linearity_claims(node, arrays)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not loops._empty_stack.compute(spec=Spec((3, 5), popxl.float32)).any()


def test_matmul_is_linear_and_its_shortcuts_give_the_sum():
    (row,) = [row for row in ROWS if row.op is ops.matmul]
    for claims in (linearity_claims, shortcut_claims):
        assert {op.name for op in check(row, row.cases[:2], claims)} >= {"matmul", "gradient"}


@pytest.mark.long
def test_every_claim_holds_in_every_case():
    for row in ROWS:
        check(row, row.cases, linearity_claims)
    # The shortcut of a gradient is the same for every op, so most rows need few cases.
    summing = [
        check(row, row.cases[: None if row.op in PRODUCTS else 1], shortcut_claims) for row in ROWS
    ]
    assert {op.name for op in set().union(*summing)} >= {"matmul", "gradient"}


def row_of(op, gradient=Gradient.STOPS):
    return Row(functools.partial(emit, op), None, [Case(sample(3), sample(3))], gradient=gradient)


@pytest.mark.parametrize(
    ("compute", "operands"), [(jnp.multiply, (0, 1)), (jnp.add, (0,)), (jnp.divide, (1,))]
)
def test_a_wrong_declaration_is_found(compute, operands):
    row = row_of(linear_in(operands)(Op("wrong", compute, same_as_input, grad=STOP)))
    with pytest.raises(AssertionError, match="`wrong` is not linear in"):
        check(row, row.cases, linearity_claims)


def test_a_gradient_that_is_not_linear_is_found():
    clipped = by_hand(lambda grad, lhs, rhs: grad.clip(-0.1, 0.1))
    op = linear_in((0, 1))(Op("wrong", jnp.add, same_as_input, grad=clipped))
    row = row_of(op, Gradient.NUMERIC)
    with pytest.raises(AssertionError, match="`wrong_grad` is not linear in"):
        check(row, row.cases, linearity_claims)


def test_a_wrong_shortcut_is_found():
    declare = SUMMED.declare(lambda varying, x, y: x.sum(0) * y.sum(0) if all(varying) else None)
    row = row_of(declare(Op("wrong", jnp.multiply, same_as_input, grad=STOP)))
    with pytest.raises(AssertionError, match="`wrong` is not summed"):
        check(row, row.cases, shortcut_claims)
