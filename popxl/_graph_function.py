"""Turning a Python function and example arguments into a graph."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any

from popxl._tensor_spec import TensorSpec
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
            raise ValueError(f"The arguments do not fit `{self.name}`: {error}.") from None
        self._bound.apply_defaults()

    def build(self) -> None:
        """Call the function in the current graph, with an input in place of each tensor."""
        arguments = self._bound.arguments
        for name, parameter in self._bound.signature.parameters.items():
            arguments[name] = self._with_inputs(parameter, arguments[name])
        for t in self._as_outputs(self._fn(*self._bound.args, **self._bound.kwargs)):
            graph_output(t)

    def _with_inputs(self, parameter: inspect.Parameter, argument: Any) -> Any:
        def add_input(name: str, t: Tensor | TensorSpec) -> Tensor:
            by_ref = self._is_by_ref(parameter.annotation)
            return graph_input(t.shape, t.dtype, name, by_ref, t.meta_shape)

        if isinstance(argument, Tensor | TensorSpec):
            return add_input(parameter.name, argument)
        if parameter.kind is parameter.VAR_KEYWORD:
            if self._all_tensors(parameter, argument.values()):
                return {key: add_input(key, t) for key, t in argument.items()}
        elif isinstance(argument, list | tuple) and self._all_tensors(parameter, argument):
            return [add_input(f"{parameter.name}_{i}", t) for i, t in enumerate(argument)]
        return argument

    def _all_tensors(self, parameter: inspect.Parameter, items: Iterable[Any]) -> bool:
        kinds = {isinstance(item, Tensor | TensorSpec) for item in items}
        if len(kinds) > 1:
            raise TypeError(
                f"Argument `{parameter.name}` of `{self.name}` mixes tensors with other values. "
                "Pass them in separate arguments."
            )
        return kinds == {True}

    def _is_by_ref(self, annotation: Any) -> bool:
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            # Not evaluated: it may name things that exist only for a type checker.
            names = re.findall(r"\w+", annotation)
            return any(n == "TensorByRef" or self._globals.get(n) is TensorByRef for n in names)
        return annotation is TensorByRef or any(map(self._is_by_ref, typing.get_args(annotation)))

    def _as_outputs(self, returned: Any) -> list[Tensor]:
        if returned is None:
            return []
        outputs = list(returned) if isinstance(returned, Iterable) else [returned]
        for output in outputs:
            if not isinstance(output, Tensor):
                raise ValueError(
                    f"`{self.name}` must return None, a Tensor or an iterable of Tensors, but "
                    f"returned {output!r}."
                )
        return outputs
