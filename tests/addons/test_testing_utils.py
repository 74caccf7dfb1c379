import numpy as np
from numpy.testing import assert_array_equal

import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl_addons import Module
from popxl_addons.testing_utils import TensorInput, ops_of_type, run_module


class Affine(Module):
    def build(self, x, scale, counter: popxl.TensorByRef, *, terms):
        weight = self.add_variable_input("weight", lambda: np.ones((2, 2)), x.dtype)
        bias = self.add_variable_input("bias", lambda: np.full(2, 100), x.dtype)
        return x @ weight * scale + bias + terms[0] - terms[1], ops.add_(counter, counter)


def test_a_module_runs_with_tensors_by_position_and_by_keyword():
    y, counter = run_module(
        Affine(),
        TensorInput(np.float64([1, 2])),
        terms=[TensorInput(0.5), TensorInput(0.25)],
        counter=TensorInput([3], popxl.float16),
        scale=10,
        weights=lambda variables: {variables.weight: np.float32([[0, 1], [1, 0]])},
    )
    assert_array_equal(y, np.float32([120.25, 110.25]), strict=True)
    assert_array_equal(counter, np.float16([6]), strict=True)


def test_ops_are_counted_by_class():
    with popxl.Ir().main_graph:
        x = popxl.variable([1.0, 2.0])
        _, graph = Affine().create_graph(x, 2, x, terms=[x, x])
    listed = graph.graph._pb_graph.getOps()
    kinds = (_ir.op.AddOp, _ir.op.MatMulOp, _ir.op.GeluOp)
    assert [ops_of_type(listed, kind) for kind in kinds] == [2, 1, 0]
