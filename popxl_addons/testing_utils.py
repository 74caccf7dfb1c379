"""Running one module on its own, for tests of layers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import popxl
from popxl.tensor import Variable
from popxl_addons._core import tensor_arguments
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_store

__all__ = ["TensorInput", "ops_of_type", "run_module"]

_Weights = Mapping[Variable, Any]


@dataclass(eq=False)
class TensorInput:
    """Host data that `run_module` turns into a variable, of `dtype` or else of the data's own."""

    data: Any
    dtype: popxl.dtype | None = None


def run_module(
    module: Module,
    *args: Any,
    weights: _Weights | Callable[[NamedTensors], _Weights] | None = None,
    **kwargs: Any,
) -> list[np.ndarray]:
    """Build `module` in a new Ir, run it once, and return an array for each of its outputs.

    Args:
        module: What to run.
        *args: The arguments of its `build`, like `**kwargs`, with a `TensorInput` for each tensor.
        weights: Data for some of its variables, or a function from their tree to such data.
    """
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        args = tuple(map(_with_variables, args))
        kwargs = {name: _with_variables(argument) for name, argument in kwargs.items()}
        factories, graph = module.create_graph(*args, **kwargs)
        variables = factories.init()
        outputs = graph.bind(variables).call(*tensor_arguments(module, args, kwargs))
        streams = list(map(host_store, outputs))
    with popxl.Session(ir, "ipu_hw") as session:
        if weights is not None:
            session.write_variables_data(weights(variables) if callable(weights) else weights)
        results = session.run()
    return [results[stream] for stream in streams]


def _with_variables(argument: Any) -> Any:
    if isinstance(argument, TensorInput):
        return popxl.variable(argument.data, argument.dtype)
    if isinstance(argument, list | tuple) and any(isinstance(x, TensorInput) for x in argument):
        return list(map(_with_variables, argument))
    return argument


def ops_of_type(ops: Iterable[object], op_type: type) -> int:
    """Count the items of `graph._pb_graph.getOps()` of a class from `popart._internal.ir.op`."""
    return sum(isinstance(op, op_type) for op in ops)
