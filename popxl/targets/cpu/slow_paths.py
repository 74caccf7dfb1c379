"""Steering large elementwise work away from the code that XLA generates badly.

| Step | XLA's own code | Here |
|---|---|---|
| a `pad` that is fused with nothing | scalar | a choice after it, which makes it a fused loop |
| a few simple ops like that, before jax 0.11 | tiles that suit only transposes | the same |
| a concatenation with a repeated number | makes such a `pad` of it | a `pad` from the start |
| `rsqrt` with several readers, before jax 0.11 | scalar | a choice, and a barrier |
| rounding to bfloat16, before jax 0.11 | vectors of half the width | integer arithmetic |
| `log1p`, before jax 0.11 | scalar | `log`, and a correction |
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl.lowering.kernel import Kernel
from popxl.ops._shared.precision import widened
from popxl.ssa.ir import CALL, Function, Step, Temp
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.halves import disguised
from popxl.targets.cpu.storing import FUSED
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.fences import simplify_numbers
from popxl.xla.primitives import BROADCAST, CONVERT, names
from popxl.xla.tracing import apply

_PAD, _CONCATENATE, _RSQRT, _LOG1P = names("pad concatenate rsqrt log1p")
_SIMPLE = CONVERT, *names("abs add add_any and ceil floor max min neg not or sub")


def expose_pads(main: Function) -> Function:
    """Run it before kernels are chosen."""
    return rewrite(main, _as_a_pad, skips=is_own_site)


@pattern(_CONCATENATE, is_for_speed=True)
def _as_a_pad(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (result,), axis = step.outputs, step.attrs["dimension"]
    if len(step.inputs) != 2 or result.nelms < TUNING.slow_array:
        return None
    for x, filler in step.inputs, step.inputs[::-1]:
        if (maker := rewriter.made_by(filler, BROADCAST)) and not maker.inputs[0].shape:
            widths, length = [(0, 0, 0)] * len(x.shape), filler.shape[axis]
            widths[axis] = (0, length, 0) if x is step.inputs[0] else (length, 0, 0)
            return apply(rewriter, lax.pad, x, *maker.inputs, padding_config=tuple(widths))
    return None


def avoid_slow_paths(main: Function) -> Function:
    """Run it once it is settled what is stored."""
    if TUNING.xla_emulates_bfloat16:
        main = rewrite(main, _round_to_bfloat16)
    if TUNING.xla_tiles_badly:
        main = simplify_numbers(main)  # That may leave a step alone.
    # What a callee reads and returns may be fused with anything.
    patterns = _lone_step, _shared_root
    return rewrite(main, *patterns, skips=lambda site: site.op is CALL or is_own_site(site))


@pattern(CONVERT, is_for_speed=True)
def _round_to_bfloat16(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (x,), (result,) = step.inputs, step.outputs
    is_rounding = (x.dtype, result.dtype) == (dtypes.float32, dtypes.bfloat16)
    return apply(rewriter, _rounded, x) if is_rounding and x.nelms >= TUNING.large_array else None


def _rounded(x: Array) -> Array:
    bits = x.view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
    return jnp.where(x != x, np.uint32(0x7FC0), nearest).astype(np.uint16).view(jnp.bfloat16)


@pattern(_PAD, *_SIMPLE, is_for_speed=True)
def _lone_step(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    (result,) = step.outputs
    if result.nelms < TUNING.slow_array or result.dtype._is_float8:
        return None
    if result.dtype is dtypes.bfloat16 and TUNING.xla_emulates_bfloat16:
        return None
    is_slow = step.op == _PAD or (TUNING.xla_tiles_badly and _is_simple(rewriter, step))
    if not is_slow or any(map(_is_fused, rewriter.original.users.get(result, ()))):
        return None
    return apply(rewriter, _chosen, *rewriter.copy(step))


@pattern(_RSQRT, is_for_speed=True)
def _shared_root(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """Without the barrier, XLA would store the bare root and copy the choice into each reader."""
    (result,) = step.outputs
    is_shared = len(rewriter.original.users.get(result, ())) > 1
    if not (TUNING.xla_tiles_badly and is_shared and result.nelms >= TUNING.slow_array):
        return None
    chosen = apply(rewriter, _chosen, *rewriter.copy(step))
    return apply(rewriter, lax.optimization_barrier, *chosen)


def _is_fused(step: Step | None) -> bool:
    return step is not None and (step.op in FUSED or step.op is CALL)


def _is_simple(rewriter: Rewriter, step: Step, depth: int = 3) -> bool:
    """Whether it leads back to stored arrays through a few simple steps alone."""
    makers = (each for each in map(rewriter.producer, step.inputs) if each and _is_fused(each))
    return (
        bool(depth)
        and step.op in _SIMPLE
        and all(_is_simple(rewriter, each, depth - 1) for each in makers)
    )


def _chosen(x: Array) -> Array:
    """Return `x`, as the outcome of a choice that XLA cannot foresee."""
    return jnp.where(disguised(jnp.float32(0)) == 0, x, np.ones((), x.dtype))


def _log1p(x: Array, **_: Any) -> Array:
    """What rounding takes off `1 + x` is known exactly, and goes back in through the derivative."""
    wide = widened(x)
    whole = 1 + wide
    correction = (wide - (whole - 1)) / whole
    y = jnp.log(whole) + jnp.where(jnp.isfinite(correction), correction, 0)
    return jnp.where(whole == 1, wide, y).astype(x.dtype)


def _has_slow_log1p(x: Array, **_: Any) -> bool:
    is_narrow = x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32)
    return TUNING.xla_has_scalar_log1p and is_narrow and x.size >= TUNING.large_array


KERNEL = Kernel(_LOG1P, _log1p, _has_slow_log1p)
