"""Gradient graphs that run the forward graph again, so that none of its results need be kept."""

from collections.abc import Iterable

import popxl
from popxl import Tensor, ops
from popxl.transforms.autodiff import ExpectedConnectionType
from popxl_addons import _core
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.utils import suffix_graph_name

_FWD = ExpectedConnectionType.Fwd


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """Return a graph that calls the forward graph and then `grad_graph`. Neither is changed.

    It takes the inputs of `grad_graph` that are gradients or forward inputs, then the other forward
    inputs, and then those that `grad_graph` has gained, such as accumulators. Its
    `grad_graph_info` describes all but the last kind.
    """
    info = grad_graph.grad_graph_info
    forward, backward = info.forward_graph, grad_graph.graph
    forward_inputs = set(forward.inputs)
    to_forward: dict[Tensor, Tensor] = {}
    to_backward: dict[Tensor, Tensor] = {}
    connections = []

    graph = backward.ir.create_empty_graph(suffix_graph_name(backward.name, "recomp"))
    with _core.editing(graph):
        for t, connection in zip(backward.inputs, info.expected_inputs, strict=False):
            source, kind = connection.fwd_tensor, connection.connection_type
            if kind is not _FWD:
                to_backward[t] = _core.input_like(t)
            elif source in forward_inputs:
                to_backward[t] = to_forward[source] = _core.input_like(source)
            else:
                continue
            connections.append((source, kind))
        for t in _by_name(forward_inputs.difference(to_forward)):
            to_forward[t] = _core.input_like(t)
            connections.append((t, _FWD))
        for t in _by_name(backward.inputs[len(info.expected_inputs) :]):
            to_backward[t] = _core.input_like(t, _core.is_by_ref(t))

        saved = info.inputs_dict(ops.call_with_info(forward, inputs_dict=to_forward))
        for gradient in ops.call(backward, inputs_dict=saved | to_backward):
            popxl.graph_output(gradient)

    recomputed = _core.describe_gradient(forward, graph, connections, info.outputs)
    return GraphWithNamedArgs.from_grad_graph(recomputed, grad_graph.args.remap(to_backward))


def _by_name(tensors: Iterable[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda t: t.name)
