"""Gradient graphs of wrapped graphs, and ones that keep a running mean of their results."""

import functools
from collections.abc import Iterable

import numpy as np

import popxl
from popxl import Graph, ReplicaGrouping, Tensor, TensorSpec, ops
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons import _core
from popxl_addons.dot_tree import sanitise
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_common import CalledGraphsGradInfoLike, GraphLike, _differentiate
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

_COUNTER = "mean_accum_counter"


def autodiff(
    graph: GraphLike,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: CalledGraphsGradInfoLike | None = None,
) -> GraphWithNamedArgs:
    """Like `popxl.transforms.autodiff`, but take and return wrapped graphs.

    The gradients that `graph` has for its callees are used, unless the last argument has others.
    Its own module's `build_grad` is not: for that, use `graph.autodiff()`.
    """
    info = _differentiate(graph, grads_provided, grads_required, called_graphs_grad_info)
    return GraphWithNamedArgs.from_grad_graph(info)


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: CalledGraphsGradInfoLike | None = None,
    replica_groupings: NamedReplicaGrouping | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """Return a gradient graph that keeps the mean of some gradients, and factories for the means.

    Its named inputs are `mean_accum_counter`, which counts its calls, and `accum.<key>` for each
    mean. Zeroing the counter restarts them.

    Args:
        graph: The forward graph.
        tensors_to_accumulate_grads: The inputs whose gradients are accumulated.
        grads_provided: As for `autodiff`.
        grads_required: The tensors whose gradients are returned. By default, none.
        called_graphs_grad_info: As for `autodiff`.
        replica_groupings: The grouping of each accumulator, by `<key>`. By default, all replicas.
    """
    accumulated = list(tensors_to_accumulate_grads)
    returned = [] if grads_required is None else list(grads_required)
    factories = _accumulator_factories(graph, accumulated, replica_groupings)
    gradient = autodiff(graph, grads_provided, returned + accumulated, called_graphs_grad_info)

    grads = gradient.graph.outputs[len(returned) :]
    with _core.editing(gradient.graph):
        inputs = {str(factory.name): factory.create_input() for factory in factories}
        counter, *means = inputs.values()
        for mean, grad in zip(means, grads, strict=True):
            with _core.beside(grad):
                ops.var_updates.accumulate_mean_(mean, grad, _core.brought_here(counter))
        with _core.beside(counter):
            ops.var_updates.accumulate_(counter, popxl.constant(1, popxl.float32))
    _core.remove_outputs(gradient.graph, range(len(returned), len(returned) + len(grads)))
    gradient.args = NamedTensors.from_dict(inputs)
    return NamedVariableFactories.pack(inputs, factories), gradient


def _accumulator_factories(
    graph: GraphWithNamedArgs, tensors: list[Tensor], groupings: NamedReplicaGrouping | None
) -> list[VariableFactory]:
    """Return the factories of the counter and of an accumulator for each tensor, named by key."""

    def zeros(name: str, spec: TensorSpec, grouping: ReplicaGrouping | None) -> VariableFactory:
        data = functools.partial(np.zeros, spec.shape, spec.dtype.as_numpy())
        grouping = grouping or graph.graph.ir.replica_grouping()
        return VariableFactory(data, spec.dtype, name, by_ref=True, replica_grouping=grouping)

    keys = {t: key for key, t in reversed(graph.args.to_dict().items())}
    factories = {_COUNTER: zeros(_COUNTER, TensorSpec((), popxl.float32), None)}
    for t in tensors:
        key = keys.get(t) or sanitise(t.name)
        if (name := f"accum.{key}") in factories:
            raise ValueError(f"Two of `tensors_to_accumulate_grads` have the key '{key}'.")
        factories[name] = zeros(
            name, t.spec, groupings[key] if groupings and key in groupings else None
        )
    return list(factories.values())


def remap_grad_info(
    grad_info: GradGraphInfo, forward_graph: Graph, backward_graph: Graph
) -> GradGraphInfo:
    """Return the same connections for two other graphs, matching tensors by their positions."""
    old = grad_info.forward_graph
    moved = dict(zip(old.outputs, forward_graph.outputs, strict=False))
    moved.update(zip(old.inputs, forward_graph.inputs, strict=False))
    if missing := [t for t in (*grad_info.inputs, *grad_info.outputs) if t not in moved]:
        raise ValueError(f"{forward_graph} has no input or output in the place of {missing[0]}.")
    inputs = [(moved[c.fwd_tensor], c.connection_type) for c in grad_info.expected_inputs]
    outputs = [moved[t] for t in grad_info.outputs]
    return _core.describe_gradient(forward_graph, backward_graph, inputs, outputs)
