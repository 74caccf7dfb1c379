"""Giving convolutions, and the gradients of their inputs, to the native product.

The kernel is read where it lies. An input with gaps, as a stride leaves in a gradient, is taken one
*phase* at a time: the places of the result that the same taps reach. No gap is multiplied.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.core.op import Shape
from popxl.lowering.kernel import Kernel
from popxl.lowering.preparation import is_fixed
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.cpu.bits import as_bits
from popxl.targets.cpu.epilogues import LAST_STEPS, Chain, chains
from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.builder import FLOAT
from popxl.targets.cpu.native.epilogue import Epilogue
from popxl.targets.cpu.native.panels import MOST_DEPTH
from popxl.targets.cpu.native.product import Matrices, Windows, multiplies_pairs, product
from popxl.targets.cpu.native.vectors import BFLOAT16, READABLE
from popxl.targets.cpu.native.weights import Floats
from popxl.targets.cpu.native_depthwise import is_depthwise, native_depthwise
from popxl.targets.cpu.strides import Run
from popxl.targets.cpu.tuning import TUNING
from popxl.targets.cpu.views import narrowest
from popxl.targets.cpu.windows import (
    Axis,
    as_an_operand,
    axes_of,
    groups_last,
    has_few_offsets,
    is_a_correlation,
    joined_offsets,
    padded,
)
from popxl.xla.primitives import CONVOLUTION, names

(_REVERSE,) = names("rev")


class _Taps(NamedTuple):
    """One axis of one phase.

    Attributes:
        met: `(places, taps)`: the offsets in an image.
        starts: The offset of each tap in the kernel.
    """

    met: np.ndarray
    starts: np.ndarray


def _phases(axis: Axis, stride: int, kernel_starts: np.ndarray) -> list[_Taps]:
    """Each has as many places. Those beyond the result are cut off later."""
    gap = axis.input_dilation
    count = gap // math.gcd(gap, axis.stride)
    met = axis.met(-(-axis.result_length // count) * count)
    offsets, reached = axis.offsets(met, stride), [met[phase] % gap == 0 for phase in range(count)]
    return [_Taps(offsets[i::count, taps], kernel_starts[taps]) for i, taps in enumerate(reached)]


def _joined(axes: Sequence[_Taps]) -> _Taps:
    met, starts = [axis.met for axis in axes], [axis.starts[None] for axis in axes]
    return _Taps(joined_offsets(met), joined_offsets(starts)[0])


def _has_short_taps(channels: int, axes: Sequence[Axis]) -> bool:
    taps = math.prod(-(-axis.kernel_length // axis.input_dilation) for axis in axes)
    return min(channels, MOST_DEPTH // taps) < TUNING.shortest_tap


def _can_join_taps(axes: Sequence[Axis], groups: int) -> bool:
    return groups == axes[-1].dilation == axes[-1].input_dilation == 1


def _is_native(step: Step) -> bool:
    if step.op != CONVOLUTION or not isa.current().lanes:
        return False
    (x, w), (result,), attrs = step.inputs, step.outputs, step.attrs
    (outputs, inputs, *_), axes = attrs["dimension_numbers"].rhs_spec, axes_of(x, w, attrs)
    channels, groups = w.shape[inputs], attrs["feature_group_count"] * attrs["batch_group_count"]
    is_readable = {t.dtype._native for t in (x, w, result)} <= set(READABLE)
    if not (is_readable and axes and x.nelms and w.nelms and result.nelms):
        return False
    products = result.nelms * w.nelms // w.shape[outputs]
    if is_depthwise(x, w, attrs):
        return products >= TUNING.native_depthwise and has_few_offsets(axes, x.nelms)
    if is_a_correlation(axes):
        return False
    if _has_short_taps(channels, axes) and _can_join_taps(axes, groups):
        *others, last = axes
        joined = last._replace(kernel_length=1)
        channels, axes = channels * last.kernel_length, [*others, joined]
    return (
        not _has_short_taps(channels, axes)
        and has_few_offsets(axes, x.nelms)
        and math.prod(axis.kernel_length for axis in axes) <= MOST_DEPTH // 2
        and w.shape[outputs] // groups >= TUNING.fewest_outputs
        and products >= TUNING.native_convolution
    )


def _takes_an_epilogue(step: Step) -> bool:
    """Whether it is one product, whose result is the convolution's as it stands."""
    if not _is_native(step):
        return False
    (x, w), attrs, last = step.inputs, step.attrs, len(step.outputs[0].shape) - 1
    counts = attrs["feature_group_count"], attrs["batch_group_count"], *attrs["lhs_dilation"]
    is_one = max(counts) == 1 or (counts[1] == 1 and is_depthwise(x, w, attrs))
    return is_one and attrs["dimension_numbers"].out_spec == (0, last, *range(1, last))


def _planned(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    function, (result,) = rewriter.original, step.outputs
    if (key := (chains, function)) not in rewriter.memo:
        rewriter.memo[key] = chains(function, _takes_an_epilogue)
    if chain := rewriter.memo[key].get(result):
        epilogue, sides = chain.epilogue(rewriter)
    elif _is_native(step) and not _takes_an_epilogue(step):
        chain, epilogue, sides = Chain(step, ()), Epilogue(), []
    else:
        raise NoMatch("it is not the last step of a native convolution")
    x, w = rewriter.current(chain.product.inputs)
    reversal = rewriter.made_by(w, _REVERSE)
    flipped = reversal.attrs["dimensions"] if reversal else ()
    if reversal and set(flipped) <= set(chain.product.attrs["dimension_numbers"].rhs_spec[2:]):
        (w,) = reversal.inputs
    else:
        flipped = ()
    if narrowest(rewriter, w).dtype._native in READABLE:
        x, w = narrowest(rewriter, x), narrowest(rewriter, w)
    are_fixed = [is_fixed(rewriter, t) for t in chain.product.inputs]
    like = {
        "shape": result.shape,
        "dtype": result.dtype._native,
        "is_prepared": are_fixed == [False, True],
    }
    return [x, w, *sides], {"epilogue": epilogue, "flipped": flipped, **like, **chain.product.attrs}


def _native_convolution(
    lhs: Array,
    w: Array,
    *sides: Array,
    epilogue: Epilogue,
    flipped: Sequence[int],
    shape: Shape,
    dtype: np.dtype,
    is_prepared: bool = False,
    **params: Any,
) -> Array:
    (batch, feature, *spatial), (outputs, inputs, *entries), order = params["dimension_numbers"]
    axes, groups = (
        axes_of(lhs, w, params),
        params["feature_group_count"] * params["batch_group_count"],
    )
    x = groups_last(lhs.transpose(batch, *spatial, feature), params["batch_group_count"])
    if _has_short_taps(w.shape[inputs], axes):
        # The pixels that a line of the kernel meets lie side by side, and so make one long tap.
        unpadded = [axis._replace(padding=(0, 0), input_dilation=1) for axis in axes[:-1]]
        w = jnp.flip(w, flipped).transpose(*entries, inputs, outputs)
        # With a channel of zeros, an odd number of terms can be multiplied in pairs too.
        is_paired = x.dtype == w.dtype == BFLOAT16 and multiplies_pairs()
        extra = 0, is_paired * w.shape[-2] * w.shape[-3] % 2
        x = jnp.pad(as_bits(x), [(0, 0)] * (x.ndim - 1) + [extra])
        w = jnp.pad(w, [(0, 0)] * (w.ndim - 2) + [extra, (0, 0)])
        x = padded(x, [*unpadded, axes[-1]]).view(lhs.dtype)
        w = w.reshape(*w.shape[:-3], 1, -1, w.shape[-1])
        starts = x.shape[-2] - axes[-1].kernel_length + 1
        axes[-1] = axes[-1]._replace(padding=(0, 0), input_length=starts, kernel_length=1)
        (*entries, inputs, outputs), flipped = range(w.ndim), ()
    images = as_an_operand(x)

    strides = [math.prod(w.shape[axis + 1 :]) for axis in range(w.ndim)]
    depth, width = (
        Run(w.shape[inputs], strides[inputs]),
        Run(w.shape[outputs] // groups, strides[outputs]),
    )
    phases = [
        _phases(
            axis,
            math.prod(x.shape[i + 2 :]),
            np.arange(axis.kernel_length)[:: -1 if entry in flipped else 1] * strides[entry],
        )
        for i, (axis, entry) in enumerate(zip(axes, entries, strict=True))
    ]
    places, numbers = [len(first.met) for first, *_ in phases], np.arange(groups)

    def phase(*taps: _Taps) -> Array:
        if not all(len(axis.starts) for axis in taps):
            return jnp.zeros((groups, len(x) * math.prod(places), width.size), FLOAT)
        starts, tap_starts = numbers * width.size * width.stride, _joined(taps).starts.tolist()
        matrices = Matrices(w, Floats(w.dtype), depth, width, starts, tap_starts=tap_starts)
        windows = Windows(_joined(taps[:-1]).met, taps[-1].met, numbers * depth.size)
        return product(images, matrices, (0,), windows, epilogue, sides, is_prepared)

    results = [phase(*taps) for taps in itertools.product(*phases)]
    if epilogue.instructions:
        return results[0].reshape(shape)
    y = _interleaved([y.reshape(groups, len(x), *places, -1) for y in results], [*map(len, phases)])
    y = y[:, *(slice(axis.result_length) for axis in axes)].astype(dtype)
    return y.transpose(np.argsort([order[0], *order[2:], order[1]]))


def _interleaved(phases: Sequence[Array], counts: Sequence[int]) -> Array:
    """Turn phases of `(G, N, places..., O)` into `(N, result..., G * O)`."""
    parts = [groups_last(y.reshape(-1, *y.shape[2:]), len(y)) for y in phases]
    for axis, count in reversed([*enumerate(counts, 1)]):
        stacks = (jnp.stack(parts[i : i + count], axis + 1) for i in range(0, len(parts), count))
        parts = [y.reshape(*y.shape[:axis], -1, *y.shape[axis + 2 :]) for y in stacks]
    return parts[0]


def _convolution(lhs: Array, w: Array, *sides: Array, **params: Any) -> Array:
    compute = native_depthwise if is_depthwise(lhs, w, params) else _native_convolution
    return compute(lhs, w, *sides, **params)


KERNELS: list[Kernel] = [
    Kernel(name, _convolution, reads=_planned, is_vendor=True)
    for name in (CONVOLUTION, *LAST_STEPS)
]
