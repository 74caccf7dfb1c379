"""Turning a Python function and example arguments into a graph."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from popxl._build.tensor_spec import TensorSpec
from popxl.module import Module
from popxl.tensor import Tensor, TensorByRef, graph_input, graph_output


class GraphFunction:
    """A function or Module, bound to the arguments that `Ir.create_graph` was given."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        named = type(fn) if isinstance(fn, Module) else fn
        if not callable(fn) or not hasattr(named, "__qualname__"):
            raise TypeError(
                f"`create_graph` takes a function or a `popxl.Module`, not {type(fn).__name__}. "
                "Wrap other callables in a function."
            )
        self.name = named.__qualname__.replace(".<locals>", "")
        self._fn = fn
        declared = fn.build if isinstance(fn, Module) else fn
        self._globals = getattr(inspect.unwrap(declared), "__globals__", {})
        try:
            self._bound = inspect.signature(declared).bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(
                f"The arguments do not match the signature of `{self.name}`: {error}."
            ) from None
        self._bound.apply_defaults()

    def build(self) -> None:
        """Call the function in the current graph, with an input in place of each tensor."""
        arguments = self._bound.arguments
        for name, parameter in self._bound.signature.parameters.items():
            arguments[name] = self._with_inputs(parameter, arguments[name])
        for t in self._as_outputs(self._fn(*self._bound.args, **self._bound.kwargs)):
            graph_output(t)

    def _with_inputs(self, parameter: inspect.Parameter, argument: Any) -> Any:
        marks = self._by_ref_marks(parameter.annotation)

        def add_input(name: str, t: Tensor | TensorSpec, by_ref: bool = any(marks)) -> Tensor:
            return graph_input(t.shape, t.dtype, name, by_ref, t.meta_shape)

        if isinstance(argument, Tensor | TensorSpec):
            return add_input(parameter.name, argument)
        if parameter.kind is parameter.VAR_KEYWORD:
            if self._all_tensors(parameter, argument.values()):
                return {key: add_input(key, t) for key, t in argument.items()}
        elif isinstance(argument, list | tuple) and self._all_tensors(parameter, argument):
            # `tuple[Tensor, TensorByRef]` speaks of each item, `list[TensorByRef]` of all.
            marks = marks if len(marks) == len(argument) else [any(marks)] * len(argument)
            return [add_input(f"{parameter.name}_{i}", t, marks[i]) for i, t in enumerate(argument)]
        return argument

    def _all_tensors(self, parameter: inspect.Parameter, items: Iterable[Any]) -> bool:
        kinds = {isinstance(item, Tensor | TensorSpec) for item in items}
        if len(kinds) > 1:
            raise TypeError(
                f"Argument `{parameter.name}` of `{self.name}` mixes tensors with other values. "
                "Pass them in separate arguments."
            )
        return kinds == {True}

    def _by_ref_marks(self, annotation: Any) -> list[bool]:
        """Return, for each innermost type in `annotation`, whether it is `TensorByRef`."""
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            # Not evaluated: it may name things that exist only for a type checker.
            parts = [self._look_up(name) for name in re.findall(r"\w+\b(?![.\[])", annotation)]
        elif not (parts := list(typing.get_args(annotation))):
            is_filler = annotation is None or annotation is type(None) or annotation is ...
            return [] if is_filler else [annotation is TensorByRef]
        return [mark for part in parts for mark in self._by_ref_marks(part)]

    def _look_up(self, name: str) -> object:
        """Return what a name in a string annotation means, as far as passing by reference goes."""
        found = TensorByRef if name == "TensorByRef" else self._globals.get(name)
        if found is TensorByRef or TensorByRef in typing.get_args(found):
            return found
        return None if name == "None" else object

    def _as_outputs(self, returned: Any) -> list[Tensor]:
        if returned is None:
            return []
        outputs = list(returned) if np.iterable(returned) else [returned]
        for output in outputs:
            if not isinstance(output, Tensor):
                raise ValueError(
                    f"`{self.name}` must return None, a Tensor or an iterable of Tensors, but "
                    f"returned {output!r}."
                )
        return outputs
