"""Turning a Python function and example arguments into a graph."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from popxl._build import nests
from popxl._build.annotations import by_ref_test
from popxl._build.tensor_spec import TensorSpec
from popxl.context import get_current_graph
from popxl.module import Module
from popxl.tensor import Tensor, graph_input, graph_output

_TENSOR = Tensor | TensorSpec


def name_of(fn: Callable[..., Any]) -> str:
    """Return what the graph of `fn` is named after."""
    return getattr(fn, "__qualname__", type(fn).__qualname__).replace(".<locals>", "")


def declaration_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that has the parameters of `fn`."""
    return fn.build if isinstance(fn, Module) else fn


class GraphFunction:
    """A function or Module, bound to the arguments that `Ir.create_graph` was given."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        if not callable(fn) or not (isinstance(fn, Module) or hasattr(fn, "__qualname__")):
            raise TypeError(
                f"`create_graph` takes a function or a `popxl.Module`, not {type(fn).__name__}. "
                "Wrap other callables in a function."
            )
        self.name, self._fn = name_of(fn), fn
        try:
            self._bound = inspect.signature(declaration_of(fn)).bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(
                f"The arguments do not match the signature of `{self.name}`: {error}."
            ) from None
        self._bound.apply_defaults()

    def tensor_arguments(self) -> dict[str, Any]:
        """Return the arguments whose leaves become inputs, by parameter."""
        arguments = self._bound.arguments
        return {name: x for name, x in arguments.items() if self._is_all_tensors(name, x)}

    def build(self) -> None:
        """Call the function in the current graph, with an input in place of each tensor."""
        body, bound = get_current_graph()._body, self._bound
        for name, argument in self.tensor_arguments().items():
            parameter = bound.signature.parameters[name]
            inputs = bound.arguments[name] = self._inputs_like(parameter, argument)
            body.parameters[name] = values = nests.mapped(lambda _, t: t._value, inputs)
            if parameter.kind is parameter.VAR_KEYWORD:
                body.keywords |= values
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                body.keywords[name] = values
        returned = self._fn(*bound.args, **bound.kwargs)
        for t in self._as_outputs(returned, body.parameters):
            graph_output(t)

    def _is_all_tensors(self, name: str, argument: Any) -> bool:
        if {isinstance(leaf, _TENSOR) for leaf in nests.leaves(argument)} == {True}:
            return True
        # As in PopXL, a dict or a deeper nest that holds other values too is passed as it is.
        is_keywords = self._bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        is_opened = is_keywords or isinstance(argument, list | tuple)
        if is_opened and any(isinstance(x, _TENSOR) for x in nests.children(argument).values()):
            raise TypeError(
                f"Argument `{name}` of `{self.name}` mixes tensors with other values. "
                "Pass them in separate arguments."
            )
        return False

    def _inputs_like(self, parameter: inspect.Parameter, argument: Any) -> Any:
        is_by_ref = by_ref_test(declaration_of(self._fn), parameter, argument)
        prefix = () if parameter.kind is parameter.VAR_KEYWORD else (parameter.name,)

        def add_input(path: nests.Path, t: Tensor | TensorSpec) -> Tensor:
            name = "_".join(map(str, prefix + path))
            new = graph_input(t.shape, t.dtype, name, is_by_ref(path), t.meta_shape)
            if new._value.by_ref and isinstance(t, Tensor):
                new._value.body.made_from[t._value] = new._value
            return new

        inputs = nests.mapped(add_input, argument)
        return list(inputs) if type(inputs) is tuple else inputs

    def _as_outputs(self, returned: Any, parameters: dict[str, Any]) -> list[Tensor]:
        if returned is None:
            return []
        if np.iterable(returned) and not nests.is_nest(returned):
            returned = list(returned)
        dicts = [part for _, part in nests.parts([*parameters.values()]) if isinstance(part, dict)]
        outputs = _flattened_like(returned, dicts)
        for output in outputs:
            if not isinstance(output, Tensor):
                raise ValueError(
                    f"`{self.name}` must return None, a Tensor, or an iterable or a nest of "
                    f"Tensors, but returned {output!r}."
                )
        return outputs


def _flattened_like(nest: Any, models: list[dict[Any, Any]]) -> list[Any]:
    """Return the leaves. A dict takes the order of a model with its keys, so a loop carries it."""
    if not nests.is_nest(nest):
        return [nest]
    keys = nests.children(nest)
    if isinstance(nest, dict):
        position = next((i for i, model in enumerate(models) if model.keys() == nest.keys()), None)
        if position is not None:
            models.append(keys := models.pop(position))  # The next such dict gets the next model.
    return [leaf for key in keys for leaf in _flattened_like(nest[key], models)]
