"""Slices whose bounds are known when the graph is built."""

import builtins
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import check_operands, emit, emit_view
from popxl.core.gradient import by_vjp
from popxl.core.ir import Value
from popxl.core.op import Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.numbers import as_int, as_ints, as_items
from popxl.tensor import Tensor

__all__ = ["slice", "slice_", "subsample"]

Bounds = int | Iterable[int | None] | None

# For each axis: the first position taken, how many are taken, and the step between them.
Runs = tuple[tuple[int, int, int], ...]


def _key(runs: Runs) -> tuple[builtins.slice, ...]:
    stops = [start + count * step for start, count, step in runs]
    return tuple(
        builtins.slice(start, stop if stop >= 0 else None, step)
        for (start, _, step), stop in zip(runs, stops, strict=True)
    )


def _sliced(t: Value, *, runs: Runs) -> Spec:
    return Spec(tuple([count for _, count, _ in runs]), t.dtype)


def _put_back(new: Array, t: Array, *, runs: Runs) -> tuple[Array]:
    if all(step == 1 for _, _, step in runs):
        return (lax.dynamic_update_slice(t, new, [start for start, _, _ in runs]),)
    return (jnp.asarray(t).at[_key(runs)].set(new),)


@linear_in((0,))
@define_op(infer=_sliced, grad=by_vjp(), write_back=_put_back)
def _slice(t: Array, *, runs: Runs) -> Array:
    return t[_key(runs)]


def _runs(t: Tensor, slices: Mapping[int, builtins.slice]) -> Runs:
    runs = [(0, size, 1) for size in t.shape]
    for axis, bounds in slices.items():
        if bounds.step == 0:
            raise ValueError(f"Cannot slice axis {axis} of {t._value} with a step of 0.")
        taken = range(t.shape[axis])[bounds]
        runs[axis] = (taken.start, len(taken), taken.step) if taken else (0, 0, 1)
    return tuple(runs)


def emit_slice(t: Tensor, slices: Mapping[int, builtins.slice]) -> Tensor:
    """Return a copy of `t` with a Python slice applied to each of some axes."""
    return emit(_slice, t, runs=_runs(t, slices))


def _slices(t: Tensor, **arguments: Any) -> dict[int, builtins.slice] | None:
    """Return the slice of each axis that the arguments name, or None if they give no bound."""
    check_operands(t=t)
    given = {name: as_items(value) for name, value in arguments.items() if value is not None}
    if given.keys() <= {"axis"}:
        return None
    lengths = {len(items) for items in given.values()}
    if len(lengths) > 1:
        raise ValueError(f"The arguments that slice '{t.name}' must have the same length: {given}.")
    count, slices = lengths.pop(), {}
    for i, axis in enumerate(as_ints("axis", given.get("axis", range(count)))):
        if not -t.rank <= axis < t.rank or axis % t.rank in slices:
            raise PopartError(f"`slice`: axis {axis} is repeated or out of range for {t._value}.")
        bounds = {name: given[name][i] if name in given else None for name in arguments}
        slices[axis % t.rank] = builtins.slice(
            *(
                None if bounds[n] is None else as_int(n, bounds[n])
                for n in ("start", "stop", "step")
            )
        )
    return slices


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Return a copy of `t` in which each of `axis` is cut to Python's `start:stop:step`.

    Each argument is an int, or a list with an entry for each axis that is cut. `axis` defaults to
    the leading ones. With no `start`, `stop` or `step`, the result is `t` itself.
    """
    slices = _slices(t, start=start, stop=stop, step=step, axis=axis)
    return t if slices is None else emit_slice(t, slices)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Like `slice`, but return a view."""
    slices = _slices(t, start=start, stop=stop, step=step, axis=axis)
    return t if slices is None else emit_view(_slice, t, runs=_runs(t, slices))


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """Return a copy of `t[::strides[0], ::strides[1], ...]`. An int strides only axis 0."""
    check_operands(t=t)
    steps = as_ints("strides", strides)
    if len(steps) > t.rank:
        raise ValueError(f"Got {len(steps)} strides, which is more than the axes of {t._value}.")
    if 0 in steps:
        raise PopartError(f"`subsample`: the strides {steps} for {t._value} include 0.")
    return emit_slice(t, {axis: builtins.slice(None, None, n) for axis, n in enumerate(steps)})
