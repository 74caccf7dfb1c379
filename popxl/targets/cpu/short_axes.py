"""Doing elementwise work on a flat array, where the last axis is too short for vectors.

XLA loops over the axes of a kernel's result. So it updates a 3x3 kernel one element at a time, up
to 14 times as slowly as a matrix.

    return w - 0.1 * grad      ->      return reshape(barrier(flat(w) - 0.1 * flat(grad)))
"""

from collections.abc import Sequence

from jax import lax

from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.storing import READ_STORED
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import BITCAST, BROADCAST, ELEMENTWISE
from popxl.xla.tracing import apply


def flatten_short_axes(main: Function) -> Function:
    """Flatten the elementwise steps that lead to such an array, if that is stored in any case."""
    return rewrite(main, _flat_step, skips=is_own_site)


def _is_stored(function: Function, x: Temp) -> bool:
    return any(user is None or user.op in READ_STORED for user in function.users[x])


def _chosen(function: Function) -> set[Temp]:
    """Return the results of those steps."""
    chosen, wanted = set[Temp](), set[Temp]()
    for step in reversed(function.steps):
        if step.op not in (*ELEMENTWISE, BITCAST) or step.outputs[0].nelms < TUNING.slow_array:
            continue
        (result,) = step.outputs
        is_short = len(result.shape) > 1 and 1 < result.shape[-1] < TUNING.lanes
        is_alike = all(x.shape in ((), result.shape) for x in step.inputs)
        if is_short and is_alike and (result in wanted or _is_stored(function, result)):
            chosen.add(result)
            wanted.update(step.inputs)
    return chosen


@pattern(*ELEMENTWISE, BITCAST, is_for_speed=True)
def _flat_step(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    function, (result,) = rewriter.original, step.outputs
    if (key := (_chosen, function)) not in rewriter.memo:
        rewriter.memo[key] = _chosen(function), {}
    chosen, flat = rewriter.memo[key]
    if result not in chosen:
        return None
    for x in step.inputs:
        if x not in flat:
            flat[x] = _flattened(rewriter, x)
    like = Temp((result.nelms,), result.dtype)
    y = rewriter.emit(step.op, *map(flat.get, step.inputs), out=like, **step.attrs)
    if _is_stored(function, result):  # Or the reshape would join the kernel, and be its result.
        (y,) = apply(rewriter, lax.optimization_barrier, y)
    (shaped,) = apply(rewriter, lax.reshape, y, new_sizes=result.shape)
    flat[shaped] = y
    return [shaped]


def _flattened(rewriter: Rewriter, x: Temp) -> Temp:
    if not x.shape:
        return x
    if (step := rewriter.made_by(x, BROADCAST)) and not step.inputs[0].shape:
        return apply(rewriter, lax.broadcast, *step.inputs, sizes=(x.nelms,))[0]
    (y,) = apply(rewriter, lax.reshape, x, new_sizes=(x.nelms,))
    # With a reshape inside the kernel, XLA would not overwrite a parameter in place.
    return y if rewriter.producer(x) else apply(rewriter, lax.optimization_barrier, y)[0]
