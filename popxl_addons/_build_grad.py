"""Gradient graphs that a module writes by hand, in its `build_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import popxl
from popxl import Graph, Tensor, ops
from popxl.transforms.autodiff import ExpectedConnectionType
from popxl_addons import _core
from popxl_addons.graph import GraphWithNamedArgs


class Aux:
    """What `build` leaves for `build_grad`. Reading a tensor there makes it an input."""

    def __init__(self) -> None:
        self.stored: dict[str, Any] = {}
        self._gradient_graph: Graph | None = None
        self._inputs: dict[str, Tensor] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self.stored[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self.stored

    def __getitem__(self, key: str) -> Any:
        if self._gradient_graph is None:
            raise RuntimeError(
                f"`aux[{key!r}]` cannot be read here. You can only get items within the "
                "`build_graph` of the gradient, which is this module's `build_grad`."
            )
        if key not in self.stored:
            raise KeyError(f"`build` stored no {key!r} in `aux`, only {list(self.stored)}.")
        value = self.stored[key]
        if isinstance(value, Tensor) and key not in self._inputs:
            self._inputs[key] = _core.add_input(self._gradient_graph, key, value.spec)
        return self._inputs.get(key, value)

    @contextmanager
    def readable(self, stored: Mapping[str, Any], graph: Graph) -> Iterator[dict[str, Tensor]]:
        """Let `stored` be read into `graph`. Yields the input that each tensor read gets."""
        before = self.stored, self._gradient_graph, self._inputs
        self.stored, self._gradient_graph, self._inputs = dict(stored), graph, {}
        try:
            yield self._inputs
        finally:
            self.stored, self._gradient_graph, self._inputs = before


class VariableGradients:
    """Where `build_grad` puts the gradient of each variable, under the variable's dotted key."""

    def __init__(self) -> None:
        self._variables: Mapping[str, Tensor] | None = None
        self._gradients: dict[str, Tensor] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._gradients

    def __getitem__(self, key: str) -> Tensor:
        self._open_variables()
        return self._gradients[key]

    def __setitem__(self, key: str, gradient: Tensor) -> None:
        variables = self._open_variables()
        if not isinstance(gradient, Tensor):
            raise TypeError(f"Not a tensor: `var_grad[{key!r}]` was given {gradient!r}.")
        if key not in variables:
            raise KeyError(f"Not a variable: {key!r}. The variables are {list(variables)}.")
        if not _same_shape(gradient, variables[key]):
            raise ValueError(
                f"Shape or meta-shape of Tensor does not match variable. '{key}' is "
                f"{variables[key].spec}, but its gradient is {gradient.spec}."
            )
        self._gradients[key] = gradient

    def _open_variables(self) -> Mapping[str, Tensor]:
        if self._variables is None:
            raise RuntimeError(
                "`var_grad` can only be used within the `build_graph` method of the gradient, "
                "which is this module's `build_grad`."
            )
        return self._variables

    @contextmanager
    def writable(self, variables: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Accept gradients for `variables`. Yields those that have been given, by key."""
        before = self._variables, self._gradients
        self._variables, self._gradients = variables, {}
        try:
            yield self._gradients
        finally:
            self._variables, self._gradients = before


def build_gradient_graph(
    build_grad: Callable[..., Any],
    aux: Aux,
    var_grad: VariableGradients,
    forward: GraphWithNamedArgs,
    grads_provided: Iterable[Tensor] | None,
    grads_required: Iterable[Tensor] | None,
) -> GraphWithNamedArgs:
    """Run `build_grad` in a new graph, and connect that to `forward`."""
    graph, variables = forward.graph, forward.args.to_dict()
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    _check_request(build_grad, graph, provided, required)
    is_variable = set(variables.values()).__contains__
    plain, weights = [t for t in required if not is_variable(t)], [*filter(is_variable, required)]
    saved: dict[Tensor, Tensor] = {}  # Each input that `aux` added, and its forward tensor.

    @functools.wraps(build_grad)
    def build(*grads: Any) -> list[Tensor]:
        with aux.readable(forward.aux, popxl.gcg()) as read, var_grad.writable(variables) as given:
            returned = build_grad(*grads)
        saved.update({t: forward.aux[key] for key, t in read.items()})
        of_weights = _variable_gradients(weights, variables, given)
        results = [*_input_gradients(plain, returned), *of_weights]
        return [
            grad if grad.dtype is t.dtype else ops.cast(grad, t.dtype)
            for t, grad in zip(plain + weights, results, strict=True)
        ]

    gradient = graph.ir.create_graph(build, *(t.spec for t in provided))
    if gradient.inputs[len(provided) :][: len(saved)] != tuple(saved):
        raise ValueError("`build_grad` must read its `aux` tensors before it adds other inputs.")
    _core.append_outputs(graph, [t for t in forward.aux.values() if isinstance(t, Tensor)])
    inputs = [(t, ExpectedConnectionType.FwdGrad) for t in provided]
    inputs += [(t, ExpectedConnectionType.Fwd) for t in saved.values()]
    info = _core.describe_gradient(graph, gradient, inputs, plain + weights)
    return GraphWithNamedArgs.from_grad_graph(info)


def _check_request(
    build_grad: Callable[..., Any], graph: Graph, provided: list[Tensor], required: list[Tensor]
) -> None:
    signature, name = inspect.signature(build_grad), build_grad.__qualname__
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    if any(parameter.kind not in positional for parameter in signature.parameters.values()):
        raise TypeError(
            f"The `{name}` method signature must only have a fixed number of positional "
            f"parameters as inputs. It is {signature}."
        )
    lists = {
        "grads_provided": (provided, "output", graph.outputs),
        "grads_required": (required, "input", graph.inputs),
    }
    for argument, (tensors, kind, allowed) in lists.items():
        if strangers := [t for t in tensors if t not in allowed]:
            raise ValueError(
                f"A Tensor specified in `{argument}` is not a {kind} of `fwd_graph`: "
                f"{strangers[0]!r}. Take them from `fwd_graph.graph.{kind}s`."
            )
    for argument, (tensors, _, _) in lists.items():
        if repeated := [t for t in tensors if tensors.count(t) > 1]:
            raise ValueError(f"`{argument}` has {repeated[0]!r} more than once. List it once.")
    try:
        signature.bind(*provided)
    except TypeError:
        raise ValueError(
            f"The {len(provided)} provided gradients do not match the signature of `{name}`, "
            f"{signature}. It needs one parameter for each."
        ) from None


def _variable_gradients(
    required: Sequence[Tensor], variables: Mapping[str, Tensor], given: Mapping[str, Tensor]
) -> list[Tensor]:
    found = {variables[key]: gradient for key, gradient in given.items()}
    if missing := [key for key, t in variables.items() if t in required and t not in found]:
        raise RuntimeError(
            f"Not all variable gradients have been specified. Set `self.var_grad` for {missing}."
        )
    return [found[t] for t in required]


def _input_gradients(required: Sequence[Tensor], returned: Any) -> list[Tensor]:
    results = list(returned) if np.iterable(returned) else [] if returned is None else [returned]
    counts = (
        f"`build_grad` returned {len(results)} gradients, but must return one for each of "
        f"{[t.name for t in required]}. Those of variables go into `self.var_grad`."
    )
    if len(results) > len(required):
        raise RuntimeError(f"Too many outputs in the grad graph: {counts}")
    if len(results) < len(required):
        raise RuntimeError(f"Not all forward graph inputs have been specified: {counts}")
    for i, (t, gradient) in enumerate(zip(required, results, strict=True)):
        if not isinstance(gradient, Tensor):
            raise ValueError(f"`build_grad` must return Tensors, but returned {gradient!r}.")
        if not _same_shape(gradient, t):
            raise ValueError(
                f"Shape or meta-shape of output Tensor at position {i} does not match its input. "
                f"'{t.name}' is {t.spec}, but its gradient is {gradient.spec}."
            )
    return results


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.meta_shape == b.meta_shape
