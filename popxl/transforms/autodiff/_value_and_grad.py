"""Differentiating a Python function."""

import functools
from collections.abc import Callable
from typing import Any

from popxl._build import closures, nests, surprises
from popxl._build.graph_function import name_of
from popxl._build.sites import add_site, bind, by_ref_positions
from popxl.core import edit
from popxl.core.builtins import CALL
from popxl.core.ir import Body, Value
from popxl.ops.var_updates import copy_var_update_
from popxl.tensor import Tensor, constant
from popxl.transforms.autodiff._differentiator import Differentiator
from popxl.transforms.autodiff._edits import Edits
from popxl.transforms.autodiff._flow import is_inexact
from popxl.transforms.autodiff._writes import WriteRemover, moved_up


def value_and_grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives the value of `f`, and its gradient for the first argument.

    As in JAX, `loss, grads = value_and_grad(f)(params, batch)`. `params` is a tensor or a nest of
    dicts, lists and tuples, and `grads` is like it, with zeros where the loss does not depend on a
    tensor. The other arguments go to `f` as they are. `f` may use and update the tensors around it,
    which count as constants.

    Args:
        f: Returns a floating-point scalar.
        has_aux: `f` returns `(loss, aux)` instead, and the result is `((loss, aux), grads)`.
    """
    if not callable(f):
        raise TypeError(f"`value_and_grad` takes a function, not {f!r}.")

    def with_gradient(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        params = closures.with_constants(params, "params")
        _require_inexact(params)

        def forward(inputs: Any) -> Any:
            return _checked(f(inputs, *args, **kwargs), name_of(f), has_aux)

        def both_ways(inputs: Any) -> tuple[Any, Any]:
            closure = closures.trace(forward, inputs, name=name_of(f))
            _warn_if_bypassed(closure.body, params)
            outputs, grads = _call_and_pull_back(closure.body, nests.leaves(inputs, Tensor))
            return closure.results(outputs), nests.refilled(inputs, Tensor, map(Tensor._of, grads))

        # As one call, all its reads come before any write that depends on a gradient.
        return closures.trace(both_ways, params, name=f"{name_of(f)}_and_grad").call(params)

    functools.update_wrapper(with_gradient, f, ("__name__", "__qualname__"), ())
    return with_gradient


def _call_and_pull_back(
    traced: Body, params: list[Tensor]
) -> tuple[list[Value], tuple[Value, ...]]:
    """Call `traced` and its gradient. Return its outputs, and the gradients of the first."""
    arguments = bind(traced, params, None, complete=True)
    written = sorted(by_ref_positions(traced, arguments))
    first, edits = len(written), Edits(traced.program)
    try:
        with edits.all_or_nothing():
            body = WriteRemover(edits).pure(traced, len(traced.outputs), written)
            loss, required = body.outputs[first], body.inputs[first : first + len(params)]
            differentiator = Differentiator(edits, {}, is_strict=False)
            derivative = differentiator.callable_derivative(body, [loss], required, may_grow=True)
    except BaseException:
        edit.erase_body(traced)
        raise
    if body is not traced:
        edit.erase_body(traced)

    site = add_site(CALL, (body,), moved_up(arguments, written))
    here = dict(zip([*body.outputs, *body.inputs], [*site.outputs, *site.inputs], strict=True))
    operands = [constant(1, loss.dtype)._value, *(here[value] for value in derivative.saved)]
    grads = add_site(CALL, (derivative.graph,), operands).outputs
    for target, content in zip(site.inputs[:first], site.outputs, strict=False):
        copy_var_update_(Tensor._of(target), Tensor._of(content))
    return list(site.outputs[first:]), grads


def _require_inexact(params: Any) -> None:
    for path, t in nests.items(params):
        if t is not None and not is_inexact(t._value):
            raise TypeError(
                f"`{nests.spelled('params', path)}` is {t._value}, but only floating-point tensors "
                "have gradients. Pass it in a later argument, or convert it with `ops.cast`."
            )


def _checked(returned: Any, name: str, has_aux: bool) -> Any:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError(f"With `has_aux`, `{name}` must return `(loss, aux)`, not {returned!r}.")
    loss = returned[0] if has_aux else returned
    if isinstance(loss, float):
        loss = constant(loss)
    if not isinstance(loss, Tensor) or loss.shape or not loss.dtype.is_floating_point:
        way_out = (
            "Pass `has_aux=True`" if is_pair and not has_aux else "Use `ops.sum` or `ops.mean`"
        )
        raise TypeError(
            f"The loss that `{name}` returns must be a floating-point scalar, but is {loss!r}. "
            f"{way_out} if that is what it lacks."
        )
    return (loss, returned[1]) if has_aux else loss


def _warn_if_bypassed(body: Body, params: Any) -> None:
    for t, value in zip(nests.leaves(params, Tensor), body.inputs, strict=False):
        if t._value in body.captures and not value.first_consumer and value not in body.outputs:
            surprises.warn_of_zero_gradient(t._value)
