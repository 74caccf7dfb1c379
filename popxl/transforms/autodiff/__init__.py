"""Making the graph that computes another graph's gradients."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Literal, overload

from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Value
from popxl.errors import PopartError
from popxl.graph import Graph
from popxl.tensor import Tensor
from popxl.transforms.autodiff._derivative import Derivative
from popxl.transforms.autodiff._differentiator import Differentiator
from popxl.transforms.autodiff._edits import Edits
from popxl.transforms.autodiff._grad_info import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
)

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: Literal[False] = False,
) -> GradGraphInfo: ...


@overload
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    *,
    return_all_grad_graphs: Literal[True],
) -> dict[Graph, GradGraphInfo]: ...


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Build the gradient graph of `graph`, and return a description of it.

    The new graph takes the provided gradients, then tensors saved from `graph`, and returns the
    required gradients. A saved tensor that is not yet an input or an output is appended to the
    outputs of `graph` and of its existing calls; the graphs that it calls grow in the same way.
    The usual call is `ops.call(info.graph, dy, inputs_dict=info.inputs_dict(forward_site))`.

    The gradient of a `repeat` or a `conditional` runs the forward part again, without its stores
    and prints, and a loop's keeps what was carried into every iteration.

    Args:
        graph: The forward graph.
        grads_provided: The outputs whose gradients will be given. By default, all.
        grads_required: The tensors whose gradients are wanted. By default, all inputs.
        called_graphs_grad_info: Gradient graphs to use in place of differentiating those callees.
        return_all_grad_graphs: Return a dict, with `graph`, the callees that a gradient passes
            through, and the entries of `called_graphs_grad_info`.

    Raises:
        PopartError: If no gradient reaches a required tensor, one arrives at an op that has none,
            or a graph on its way writes in place. The Ir is then unchanged.
    """
    body = _forward_body(graph)
    infos = _supplied(body, called_graphs_grad_info or {})
    if body not in infos:
        provided = _values(body, "grads_provided", grads_provided, body.outputs)
        required = _values(body, "grads_required", grads_required, body.inputs)
        _check_request(body, provided, required)
        callees = callees_first(body)[:-1]
        supplied = {callee: infos[callee]._derivative for callee in callees if callee in infos}
        derivatives = _differentiate(
            body, provided, required, supplied, callees if return_all_grad_graphs else []
        )
        infos |= {found.forward: GradGraphInfo._of(found) for found in derivatives}
    if return_all_grad_graphs:
        return {Graph._of(forward): info for forward, info in infos.items()}
    return infos[body]


def _differentiate(
    body: Body,
    provided: list[Value],
    required: list[Value],
    supplied: dict[Body, Derivative],
    also: list[Body],
) -> list[Derivative]:
    """Return the derivative of `body`, and of those callees in `also` that it passes through."""
    for derivative in supplied.values():
        derivative.check_wiring()
    edits = Edits(body.program)
    differentiator = Differentiator(edits, supplied)
    with edits.all_or_nothing():
        derivatives = [differentiator.callable_derivative(body, provided, required, may_grow=True)]
        for callee in reversed(also):
            wanted = callee not in supplied and differentiator.has_entered(callee)
            if wanted and (general := differentiator.general(callee)):
                derivatives.append(general)
    return derivatives


def _forward_body(graph: Graph) -> Body:
    if not isinstance(graph, Graph):
        raise TypeError(f"`autodiff` takes a Graph, from `ir.create_graph`, not {graph!r}.")
    if graph._body.is_root:
        root = f"The entry point '{graph.name}'" if graph.name else "The main graph"
        raise PopartError(
            f"{root} cannot be differentiated. Move the forward pass into a graph from "
            "`ir.create_graph`."
        )
    return graph._body


def _supplied(body: Body, infos: Mapping[Graph, GradGraphInfo]) -> dict[Body, GradGraphInfo]:
    for graph, info in infos.items():
        if not isinstance(graph, Graph) or not isinstance(info, GradGraphInfo):
            raise TypeError(
                "`called_graphs_grad_info` maps each Graph to a GradGraphInfo, but maps "
                f"{graph!r} to a {type(info).__name__}."
            )
        if info.forward_graph != graph or graph._body.program is not body.program:
            raise PopartError(
                f"`called_graphs_grad_info` gives {graph._body} of {graph._body.program} the "
                f"gradient of {info.forward_graph._body} of {info.graph._body.program}. Key each "
                f"info by its `forward_graph`, which must be in {body.program}."
            )
    return {graph._body: info for graph, info in infos.items()}


def _values(
    body: Body, name: str, tensors: Iterable[Tensor] | None, default: list[Value]
) -> list[Value]:
    if tensors is None:
        return list(default)
    if isinstance(tensors, Tensor):
        raise TypeError(f"`{name}` is a list of Tensors. Put '{tensors.name}' in one.")
    values = []
    for t in tensors:
        if not isinstance(t, Tensor):
            raise TypeError(f"`{name}` must hold Tensors, but holds {t!r}.")
        if t._value.body is not body:
            raise PopartError(
                f"'{t.id}', in `{name}`, belongs to {t._value.body} and not to {body}. Take the "
                "tensors from `graph.inputs` and `graph.outputs`."
            )
        values.append(t._value)
    return values


def _check_request(body: Body, provided: list[Value], required: list[Value]) -> None:
    if not required:
        raise PopartError(
            f"No gradient of {body} is required: `grads_required` is empty, or the graph has no "
            "inputs. Name at least one tensor."
        )
    outputs = set(body.outputs)
    for value in provided:
        if value not in outputs:
            message = f"'{value.name}', in `grads_provided`, is not an output of {body}."
            warnings.warn(message, stacklevel=3)
