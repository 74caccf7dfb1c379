"""Reading which tensors of an argument its parameter's annotation passes by reference."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

from popxl._build import nests
from popxl.tensor import TensorByRef

# What an annotation holds besides the types of tensors: optionals, `...` and the keys of dicts.
_FILLERS = {"None": None, "NoneType": type(None), "...": ..., "str": str, "int": int}


def by_ref_test(
    fn: Callable[..., Any], parameter: inspect.Parameter, argument: Any
) -> Callable[[nests.Path], bool]:
    """Return a function that says if the leaf of `argument` at a path is passed by reference."""
    marks = _marks(parameter.annotation, getattr(inspect.unwrap(fn), "__globals__", {}))
    if len(set(marks)) > 1:
        if any(len(path) > 1 for path, _ in nests.items(argument)):
            raise TypeError(
                f"The annotation of `{parameter.name}` passes only a part of a nest by reference. "
                "Give that part a parameter of its own."
            )
        # `tuple[Tensor, TensorByRef]` speaks of each item, `list[TensorByRef]` of all.
        if isinstance(argument, list | tuple) and len(marks) == len(argument):
            return lambda path: nests.children(marks)[path[0]]
    return lambda path: any(marks)


def _marks(annotation: Any, names: Mapping[str, Any]) -> list[bool]:
    """Return, for each innermost type in `annotation`, whether it is `TensorByRef`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Not evaluated: it may name things that exist only for a type checker.
        parts = [_look_up(name, names) for name in re.findall(r"\w+\b(?![.\[])", annotation)]
    elif not (parts := list(typing.get_args(annotation))):
        is_filler = any(annotation is filler for filler in _FILLERS.values())
        return [] if is_filler else [annotation is TensorByRef]
    return [mark for part in parts for mark in _marks(part, names)]


def _look_up(name: str, names: Mapping[str, Any]) -> object:
    """Return what a name in a string annotation means, as far as passing by reference goes."""
    found = TensorByRef if name == "TensorByRef" else names.get(name)
    if found is TensorByRef or TensorByRef in typing.get_args(found):
        return found
    return _FILLERS.get(name, object)
