"""Giving `ops.attention`, and those that `attention/fusion.py` finds, to the native kernel.

An op expands to one primitive, so that its kernel can later see where the operands lie.

The keys behind a causal mask that is finite or written out are skipped, but only if that changes
nothing. A mask of -1e4 does not hide a score of 2e4, nor one in a row that another mask pushes just
as low, and 0 times NaN is NaN. So each run bounds the hidden scores, and visits them after all if
they count.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core

from popxl import dtypes
from popxl.core.op import Shape, Spec
from popxl.lowering.kernel import Kernel
from popxl.ops._shared.random_bits import GAMMA, states_at
from popxl.ops.attention import _attention
from popxl.ssa.ir import Step, Temp
from popxl.ssa.rewrite import NoMatch, Rewriter
from popxl.targets.attention.form import (
    ATTENTION,
    AttentionKernel,
    Causal,
    Combine,
    Dropout,
    Form,
    Scale,
    Select,
    Stage,
)
from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.attention.backward import gradients
from popxl.targets.cpu.native.attention.forward import attend
from popxl.targets.cpu.native.attention.rows import FIRST_SIDE, Drawn, Kind, Layout, Placed, Sizes
from popxl.targets.cpu.native.attention.tiles import whole_vectors
from popxl.targets.cpu.native.vectors import READABLE
from popxl.targets.cpu.strides import Run, View, joined, offsets_of, view_in, whole
from popxl.targets.cpu.tuning import TUNING

_LARGEST_HEAD = 256  # The kernel's blocks are on the stack.

# From operands of one rank, and in a gradient the two residuals, to results of the given `types`.
_native = core.Primitive(NATIVE_ATTENTION := "native_attention")
_native.multiple_results = True
_native.def_abstract_eval(
    lambda *operands, types, **attrs: [ShapedArray(shape, np.float32) for shape in types]
)


class _Heads(NamedTuple):
    """The batch axes of an attention, and those along which its keys and values are shared."""

    batch: Shape
    shared: tuple[int, ...]

    @classmethod
    def of(cls, batch: Sequence[int], key: Array, value: Array) -> "_Heads":
        return cls(
            tuple(batch), tuple(i for i in range(len(batch)) if key.shape[i] == value.shape[i] == 1)
        )

    @property
    def own(self) -> list[int]:
        return [axis for axis in range(len(self.batch)) if axis not in self.shared]

    @property
    def groups(self) -> Shape:
        return tuple(self.batch[axis] for axis in self.own)

    @property
    def members(self) -> Shape:
        return tuple(self.batch[axis] for axis in self.shared)

    def from_rows(self, x: Array, depth: int) -> Array:
        """Return `(*batch, queries, depth)` from the kernel's `(*groups, rows, whole vectors)`."""
        x = x[..., :depth].reshape(*self.groups, -1, *self.members, depth)
        last = len(self.batch)
        return x.transpose(np.argsort([*self.own, last, *self.shared, last + 1]))

    def from_keys(self, x: Array, depth: int) -> Array:
        """Likewise from `(*groups, keys, whole vectors)`."""
        return jnp.expand_dims(x[..., :depth], self.shared)

    def in_front(self, size: int) -> "_Heads":
        return _Heads((size, *self.batch), tuple(axis + 1 for axis in self.shared))


def _bind(heads: _Heads, types: Sequence[Shape], *operands: Array, **attrs: Any) -> Sequence[Array]:
    """Apply the primitive. The folded replicas are further groups. `types` follow the groups."""

    @jax.custom_batching.custom_vmap
    def bound(*arrays: Array) -> Sequence[Array]:
        return _native.bind(
            *arrays, heads=heads, types=tuple(heads.groups + shape for shape in types), **attrs
        )

    @bound.def_vmap
    def for_a_fold(size: int, are_mapped: Sequence[bool], *arrays: Array) -> Any:
        pairs = zip(arrays, are_mapped, strict=True)
        stacked = (x if is_mapped else lax.broadcast(x, [size]) for x, is_mapped in pairs)
        return _bind(heads.in_front(size), types, *stacked, **attrs), [True] * len(types)

    return bound(*operands)


def _prepared(
    form: Form, operands: Sequence[Array], bound: Array | None
) -> tuple[list[Array], Kind]:
    """Return the operands that the kernel takes, and its kind but for their layouts."""
    arrays = list(operands)

    def native(stage: Stage) -> Any:
        if (
            isinstance(stage, Combine)
            and (x := arrays[FIRST_SIDE + stage.side]).dtype not in READABLE
        ):
            arrays.append(x.astype(np.float32))
            return replace(stage, side=len(arrays) - 1 - FIRST_SIDE)
        if not isinstance(stage, Dropout):
            return stage
        *strides, step = map(np.uint64, stage.strides)
        places = sum(
            lax.broadcasted_iota(np.uint64, (*form.shape[:-1], 1), i) * n
            for i, n in enumerate(strides)
        )
        arrays.append(states_at(operands[FIRST_SIDE + stage.seed], jnp.asarray(places)))
        return Drawn(len(arrays) - 1 - FIRST_SIDE, int(step) * int(GAMMA) % 2**64, stage.p)

    stages = [tuple(map(native, stages)) for stages in (form.on_scores, form.on_probabilities)]
    position = None if bound is None else len(arrays) - FIRST_SIDE
    arrays += [] if bound is None else [bound]
    depths = operands[0].shape[-1], operands[2].shape[-1]
    kind = Kind((), *depths, stages[0], stages[1], form.is_one_op, position)
    return [lax.broadcast_to_rank(x, len(form.shape)) for x in arrays], kind


def _in_vectors(depth: int) -> int:
    return whole_vectors(depth, isa.current().lanes)


def _needs_a_bound(form: Form) -> bool:
    """Whether keys are skipped subject to one. `ops.attention` needs none for a mask of -inf."""
    if (causal := _causal(form)) is None or (form.is_one_op and causal.fill == -math.inf):
        return False
    return form.shape[-1] >= TUNING.fewest_skipped_keys


def _fused_attention(*operands: Array, form: Form, has_gradient: bool) -> Sequence[Array]:
    """Return the result, and then the residuals: the kernel's own two results, and the bound."""
    query, key, value = operands[:3]
    bound = None
    if _needs_a_bound(form):
        wide = [x.astype(np.float32) for x in (query, key, value)]
        bound = _highest_hidden_score(form, wide[0], wide[1], wide[2], operands[3:])
    (arrays, kind), heads = _prepared(form, operands, bound), _Heads.of(form.shape[:-2], key, value)
    types = [spec.shape[len(heads.groups) :] for spec in _residuals(*operands, form=form)[:2]]
    saved = _bind(
        heads, types, *arrays, kind=kind, queries=form.shape[-2], has_gradient=has_gradient
    )
    result = heads.from_rows(saved[0], kind.value_depth).astype(form.dtype._native)
    return result, *saved, *([] if bound is None else [bound])


def _residuals(query: Any, key: Any, value: Any, *sides: Any, form: Form) -> list[Spec]:
    heads = _Heads.of(form.shape[:-2], key, value)
    rows = *heads.groups, form.shape[-2] * math.prod(heads.members)
    shapes = [(*rows, _in_vectors(value.shape[-1])), (*rows, 2), *[()] * _needs_a_bound(form)]
    return [Spec(shape, dtypes.float32) for shape in shapes]


def _fused_attention_grad(
    grad: Array, result: Array, statistics: Array, *operands: Array, form: Form
) -> Sequence[Array]:
    bound, operands = (operands[0], operands[1:]) if _needs_a_bound(form) else (None, operands)
    (arrays, kind), heads = (
        _prepared(form, operands, bound),
        _Heads.of(form.shape[:-2], *operands[1:3]),
    )
    depths = kind.depth, kind.depth, kind.value_depth
    types = [
        (n, _in_vectors(depth))
        for n, depth in zip((result.shape[-2], *form.shape[-1:] * 2), depths, strict=True)
    ]
    grads = _bind(
        heads,
        types,
        *arrays,
        grad,
        result,
        statistics,
        kind=kind,
        queries=form.shape[-2],
        has_gradient=True,
    )
    arranged = heads.from_rows(grads[0], depths[0]), *map(heads.from_keys, grads[1:], depths[1:])

    def like(grad: Array, x: Array) -> Array:
        broadcast = [axis for axis, size in enumerate(x.shape) if size != grad.shape[axis]]
        return (grad.sum(broadcast, keepdims=True) if broadcast else grad).astype(x.dtype)

    return [*map(like, arranged, operands)]


def _fits(query: Any, key: Any, value: Any) -> bool:
    is_typed = all(
        x.dtype in READABLE and x.size and x.shape[-1] <= _LARGEST_HEAD for x in (query, key, value)
    )
    return is_typed and bool(isa.current().lanes)


def _applies(*operands: Any, form: Form, has_gradient: bool) -> bool:
    if not _fits(*operands[:3]):
        raise NoMatch(
            f"its heads are empty or over {_LARGEST_HEAD} wide, or this CPU has no kernel"
        )
    return True


def _is_large(query: Any, key: Any, value: Any, *mask: Any, is_causal: bool, scale: float) -> bool:
    return key.size >= TUNING.large_array and _fits(query, key, value)


def _decoding_attention(
    query: Array, key: Array, value: Array, *masks: Array, is_causal: bool, scale: float
) -> Array:
    """`ops.attention` with too few queries for fusion, as when it continues a cache."""
    *batch, heads, queries, _ = query.shape
    groups, keys = key.shape[-3:-1]

    def by_groups(x: Array) -> Array:
        *leading, size, tokens, last = lax.broadcast_to_rank(x, query.ndim).shape
        return x.reshape(*leading, min(size, groups), -1, tokens, last)

    stages: list[Stage] = [Scale(scale)]
    stages += [
        Select(0, True, -math.inf) if mask.dtype == bool else Combine("add", 0) for mask in masks
    ]
    stages += [Causal(0, -math.inf, is_added=False)] * is_causal
    shape = *batch, groups, heads // groups, queries, keys
    form = Form(shape, tuple(stages), (), dtypes._BY_NUMPY[query.dtype], is_one_op=True)
    result, *_ = _fused_attention(
        *map(by_groups, (query, key, value, *masks)), form=form, has_gradient=False
    )
    return result.reshape(*query.shape[:-1], value.shape[-1])


def _where_they_lie(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    count = len(step.inputs) - 2 * (len(step.outputs) == 3)
    arrays: list[Temp] = []
    views = []
    for i, x in enumerate(step.inputs[:count]):
        view, own = view_in(rewriter, step.outputs[0], i)
        tokens, last = (joined(view, axis) for axis in view.axes[-2:])
        strides = [[], [1], *[[0]] * (FIRST_SIDE <= i < count - (len(step.outputs) == 3))]
        if (
            len(tokens) > 1
            or [run.stride for run in last] not in strides
            or view.dtype == np.int8
            or any(run.stride >= view.span for run in tokens + last)
        ):
            view, own = whole(x.shape, x.dtype._native), [x]
        arrays += own
        views.append((view, len(own)))
    return [*arrays, *step.inputs[count:]], {"views": views, **step.attrs}


def _placed(view: View, arrays: Sequence[Array], heads: _Heads) -> Placed:
    runs = (view.axes[axis] or (Run(heads.batch[axis], 0),) for axis in (*heads.own, *heads.shared))
    records, starts = view.locate(arrays, offsets_of(run for axis in runs for run in axis))
    (tokens,), (last,) = (joined(view, axis) or [Run(1, 0)] for axis in view.axes[-2:])
    return Placed(
        Layout(view.dtype, bool(view.rows), not last.stride),
        arrays[0],
        starts,
        records,
        tokens.stride,
    )


def _native_attention(
    *arrays: Array,
    views: Sequence[tuple[View, int]],
    heads: _Heads,
    types: Sequence[Shape],
    kind: Kind,
    queries: int,
    has_gradient: bool,
) -> Sequence[Array]:
    placed = []
    for view, count in views:
        placed.append(_placed(view, arrays[:count], heads))
        arrays = arrays[count:]
    kind, members = kind._replace(layouts=tuple(x.layout for x in placed)), math.prod(heads.members)
    sizes = Sizes(math.prod(heads.groups), members, members * queries, views[1][0].shape[-2], 0, 0)
    results = (
        gradients(kind, sizes, placed, *arrays)
        if arrays
        else attend(kind, sizes, placed, has_gradient)
    )
    return [*map(jnp.reshape, results, types)]


def _reduced(
    combine: Callable[..., Array], x: Array, start: Any, axes: Sequence[int] | None = None
) -> Array:
    """Reduce in one kernel. XLA would compile a kernel for each factor of 32, and store `x` first.

    It does that only to a reduction with one result, so this has a second one that does no work.
    """
    start = np.array(start, x.dtype)
    result, unchanged = lax.reduce(
        (x, jnp.full_like(x, start)),
        (start, start),
        lambda a, b: (combine(a[0], b[0]), a[1]),
        range(x.ndim) if axes is None else axes,
    )
    return combine(result, unchanged)


class _Extremes(NamedTuple):
    """Stands in for a tile, in which a side has one of its extreme values."""

    reduce: Callable[..., Array]
    sides: Sequence[Array]

    def side(self, position: int) -> Array:
        return self.reduce(self.sides[position])

    def indices(self, axis: int) -> Array:
        raise AssertionError("Only causal masks and dropout ask where a score is.")


def _highest_hidden_score(
    form: Form, query: Array, key: Array, value: Array, sides: Sequence[Array]
) -> Array:
    """Bound the scores behind the first causal mask. If a factor is not finite, return NaN.

    Each stage is monotonic in the score and in its side, so it is extreme where they are.
    """
    if (causal := _causal(form)) is None:
        return jnp.float32(np.nan)
    squares = [_reduced(lax.add, jnp.square(x), 0, [x.ndim - 1]) for x in (query, key, value)]
    longest_query, longest_key, longest_value = (jnp.sqrt(_reduced(lax.max, x, 0)) for x in squares)
    largest = longest_query * longest_key
    bounds = largest * jnp.array([-1.01, 1.01], np.float32)
    for stage in form.on_scores:
        if stage is causal:
            ends = causal.hidden(bounds)
        elif isinstance(stage, Causal):
            ends = jnp.append(bounds, stage.hidden(bounds))
        else:
            ends = jnp.stack([stage(bounds, _Extremes(f, sides)) for f in (jnp.min, jnp.max)])
        bounds = jnp.stack([ends.min(), ends.max()])
    return jnp.where(jnp.isfinite(largest + longest_value), bounds[1], np.nan)


def _causal(form: Form) -> Causal | None:
    return next((stage for stage in form.on_scores if isinstance(stage, Causal)), None)


KERNEL = AttentionKernel(
    ATTENTION,
    _fused_attention,
    _applies,
    gradient=_fused_attention_grad,
    residuals=_residuals,
    fewest_tokens=TUNING.fewest_tokens,
    fewest_scores=TUNING.fewest_scores,
    is_vendor=True,
)
KERNELS = [
    KERNEL,
    Kernel(_attention, _decoding_attention, _is_large, is_vendor=True),
    Kernel(
        NATIVE_ATTENTION, _native_attention, reads=_where_they_lie, is_vendor=True, is_required=True
    ),
]
