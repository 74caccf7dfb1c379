"""Making a Python function one called graph for each signature."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, overload

import numpy as np

from popxl._build import closures, nests
from popxl._build.annotations import by_ref_test
from popxl._build.graph_function import declaration_of, name_of
from popxl._build.signatures import by_value, leaf_key
from popxl.context import get_current_context
from popxl.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


@overload
def function(f: F, recompute: bool = False) -> F: ...


@overload
def function(*, recompute: bool = False) -> Callable[[F], F]: ...


def function(f: Any = None, recompute: bool = False) -> Any:
    """Decorate `f` so that it builds one graph for each signature, and calls that.

    The signature is the type of each tensor among the arguments, in any nest of dicts, lists and
    tuples, and the value of everything else. `f` runs once for each, as under `jax.jit`, so it does
    not notice later changes to Python objects. It may return any nest.

    Arguments are copied in, unless they are annotated `TensorByRef`. `f` may also use and update
    the tensors around it.

    Args:
        f: The function. Without it, the result is a decorator.
        recompute: Keep only the arguments for the gradient, which runs `f` again.
    """
    if f is None:
        return functools.partial(function, recompute=recompute)
    if not callable(f):
        raise TypeError(f"`popxl.function` decorates a function, not {f!r}. Write `recompute=`.")
    signature = inspect.signature(declaration_of(f))
    # A bound method is made anew each time, and an object may have no hash.
    identity = by_value(f) if isinstance(f, Hashable) else object()

    @functools.wraps(declaration_of(f), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments, context = dict(bound.arguments), get_current_context()
        made = context.graph._body.program.closures
        key = identity, bool(recompute), context._ipu_tag, _key(arguments)
        if key not in made or not _is_in_reach(made[key]):
            made[key] = closures.trace(functools.partial(_run, f, bound), name=name_of(f))
            made[key].body.is_recomputed = bool(recompute)
        return made[key].call(arguments)

    return call


def _run(f: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    """Call `f` with an input of the current graph in place of each tensor."""

    def with_inputs(name: str, argument: Any) -> Any:
        tensors = [(path, t) for path, t in nests.items(argument) if isinstance(t, Tensor)]
        if not tensors:
            return argument
        is_by_ref = by_ref_test(declaration_of(f), bound.signature.parameters[name], argument)
        inputs = [closures.input_like(t, (name, *path), is_by_ref(path)) for path, t in tensors]
        return nests.refilled(argument, Tensor, inputs)

    bound.arguments = {name: with_inputs(name, x) for name, x in bound.arguments.items()}
    return f(*bound.args, **bound.kwargs)


def _key(x: Any) -> Hashable:
    if nests.is_nest(x):
        kind: Any = type(x)
        return kind, *[(by_value(key), _key(item)) for key, item in nests.children(x).items()]
    if isinstance(x, np.ndarray):
        return np.ndarray, x.shape, x.dtype, x.tobytes()
    return leaf_key(x)


def _is_in_reach(closure: closures.Closure) -> bool:
    """Whether all that `closure` has captured is still around. Else `f` must mean others now."""
    around = [graph._body for graph in get_current_context()._graphs]
    return all(value.is_state or value.body in around for value in closure.body.captures)
