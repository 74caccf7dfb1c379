"""Attention through cuDNN, which computes `softmax(scale * q @ k.T + bias) @ v` in half precision.

The stages of a form are folded into that scale and that bias. A constant causal mask becomes
`is_causal` instead, with which cuDNN skips the hidden blocks and needs no bias at all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl import dtypes
from popxl._base.log import Logger
from popxl.core.op import Shape, Spec
from popxl.lowering.computation import tracing_settings
from popxl.lowering.target import Target
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.form import (
    ATTENTION,
    AttentionKernel,
    Causal,
    Combine,
    Form,
    Scale,
    Select,
    Stage,
)

_log = Logger("session")

# A mask this low counts as hiding its scores. It is a little above -1e4 in bfloat16.
_HIDING = -9e3


class _Whole(NamedTuple):
    """All the scores, as one tile."""

    shape: Shape
    sides: Sequence[Array]

    def side(self, position: int) -> Array:
        return self.sides[position]

    def indices(self, axis: int) -> Array:
        return jnp.indices(self.shape, np.int32, sparse=True)[axis]


def _scale(stages: Sequence[Stage]) -> float:
    return math.prod(stage.factor for stage in stages if isinstance(stage, Scale))


def _masks(form: Form) -> list[Stage]:
    return [stage for stage in form.on_scores if not isinstance(stage, Scale)]


def _final_fill(form: Form, mask: Causal | Select) -> float:
    """Return the fill of a mask as the softmax sees it."""
    return mask.fill * _scale(form.on_scores[form.on_scores.index(mask) :])


def _implicit_mask(form: Form) -> Causal | None:
    """Return the mask that `is_causal` can stand for.

    A finite one will do only on its own, since another could push a row's visible keys as low.
    """
    masks, (queries, keys) = _masks(form), form.shape[-2:]
    highest = _HIDING if len(masks) == 1 else -math.inf
    for mask in masks:
        is_diagonal = isinstance(mask, Causal) and mask.offset == 0 and queries == keys
        if is_diagonal and isinstance(mask, Causal) and _final_fill(form, mask) <= highest:
            return mask
    return None


def _bias(form: Form, stages: Sequence[Stage], sides: Sequence[Array]) -> Array:
    """Return what `stages` make of scores of 0, with a size of 1 where the batch is all alike."""
    shapes = [side.shape for side in sides]
    shape = jnp.broadcast_shapes((*[1] * (len(form.shape) - 2), *form.shape[-2:]), *shapes)
    bias = jnp.zeros(shape, np.float32)
    for stage in stages:
        bias = stage(bias, _Whole(form.shape, sides))
    return bias


class _Heads:
    """Merges the batch axes into cuDNN's two, and keeps the heads of a group together."""

    def __init__(self, query: Shape, key: Shape) -> None:
        batch = range(len(query) - 2)
        own = [axis for axis in batch if key[axis] > 1]
        self._order = *own, *(axis for axis in batch if axis not in own), len(batch), len(batch) + 1
        self._split = max(len(own) - 1, 0)
        self._batch = [query[axis] for axis in self._order[:-2]]

    def merged(self, x: Array) -> Array:
        """Return `(*batch, m, n)` as `(sequences, heads, m, n)`."""
        x = x.transpose(self._order)
        return x.reshape(math.prod(x.shape[: self._split]), -1, *x.shape[-2:])

    def merged_bias(self, bias: Array) -> Array:
        """Like `merged`. Each of the two axes must be broadcast wholly, or not at all."""
        sizes = [bias.shape[axis] for axis in self._order]
        for part in (slice(0, self._split), slice(self._split, len(self._batch))):
            if math.prod(sizes[part]) > 1:
                sizes[part] = self._batch[part]
        return self.merged(jnp.broadcast_to(bias, np.take(sizes, np.argsort(self._order)).tolist()))

    def apart(self, x: Array) -> Array:
        """Undo `merged` for the result."""
        return x.reshape(*self._batch, *x.shape[-2:]).transpose(np.argsort(self._order).tolist())


def _attend(form: Form, sides: Sequence[Array], query: Array, key: Array, value: Array) -> Array:
    heads, implicit, masks = _Heads(query.shape, key.shape), _implicit_mask(form), _masks(form)
    bias, row_factors = None, None
    if masks and masks != [implicit]:
        bias = _bias(form, [stage for stage in form.on_scores if stage is not implicit], sides)
        finite = np.float32(jnp.finfo(query.dtype).min)
        bias = jnp.where(jnp.isinf(bias), bias, jnp.maximum(bias, finite)).astype(query.dtype)
        bias = heads.merged_bias(bias)
        # Where the program's softmax has no key at all and gives NaN, cuDNN gives 0.
        is_empty = (_bias(form, form.on_scores, sides) == -np.inf).all(-1, keepdims=True)
        row_factors = jnp.where(is_empty, form.empty_rows, 1).astype(query.dtype)
    if len(masks) == 1 and isinstance(masks[0], Select):
        # A row that is replaced wholly has equal scores, and so it must after a bias is added.
        is_kept = (sides[masks[0].side] == masks[0].keeps).any(-1, keepdims=True)
        query = jnp.where(is_kept, query, 0)
    query, key, value = (heads.merged(x).swapaxes(1, 2) for x in (query, key, value))
    result = jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias,
        scale=_scale(form.on_scores),
        is_causal=implicit is not None,
        implementation="cudnn",
    )
    result = heads.apart(result.swapaxes(1, 2))
    return result if row_factors is None else result * row_factors


def _cudnn_attention(*operands: Array, form: Form, has_gradient: bool) -> Array:
    attend = functools.partial(_attend, form, operands[3:])
    # JAX does not hand out cuDNN's residuals, so the gradient traces this same call again. Asking
    # for the training form here too lets XLA merge the two.
    return jax.vjp(attend, *operands[:3])[0] if has_gradient else attend(*operands[:3])


def _cudnn_attention_grad(grad: Array, *operands: Array, form: Form) -> Any:
    return jax.vjp(functools.partial(_attend, form, operands[3:]), *operands[:3])[1](grad)


def _check_stages(form: Form, dtype: dtypes.dtype, sides: Sequence[Spec]) -> None:
    if form.on_probabilities:
        raise NoMatch("cuDNN cannot scale the probabilities, or drop those that the program would")
    for stage in form.on_scores:
        if isinstance(stage, Scale):
            is_possible = 0 < stage.factor < math.inf
        elif isinstance(stage, Combine):
            is_possible = stage.operation in ("add", "sub") and sides[stage.side].dtype is dtype
        elif isinstance(stage, Causal | Select):
            # Adding a fill is as good as putting it in place only if that hides the score.
            highest = _HIDING if len(_masks(form)) == 1 else -math.inf
            is_added = isinstance(stage, Causal) and stage.is_added
            is_possible = is_added or _final_fill(form, stage) <= highest
        else:
            is_possible = False
        if not is_possible:
            raise NoMatch(f"cuDNN takes a scale and a bias of {dtype}, and {stage} is neither")


def _applies(*types: Array, form: Form, has_gradient: bool) -> bool:
    query, key, value, *sides = (Spec(x.shape, dtypes.dtype.as_dtype(x.dtype)) for x in types)
    if {query.dtype, key.dtype, value.dtype, form.dtype} not in (
        {dtypes.float16},
        {dtypes.bfloat16},
    ):
        raise NoMatch("cuDNN takes operands that are all float16, or all bfloat16")
    if query.shape[:-2] != form.shape[:-2] or key.shape[:-1] != value.shape[:-1]:
        raise NoMatch("cuDNN can share only a key together with its value between heads")
    _check_stages(form, query.dtype, sides)

    # What else cuDNN accepts depends on its version and on the device, so it is asked.
    forward = functools.partial(_cudnn_attention, form=form, has_gradient=has_gradient)
    try:
        with tracing_settings(Target("cudnn")):
            result = jax.eval_shape(forward, *types)
            if has_gradient:
                backward = functools.partial(_cudnn_attention_grad, form=form)
                jax.eval_shape(backward, result, *types)
    except Exception as error:
        reason = f"cuDNN does not take it ({type(error).__name__}: {error})"
        _log.info(f"Attention with scores of shape {form.shape} is compiled as written: {reason}")
        raise NoMatch(reason) from None
    return True


KERNEL = AttentionKernel(
    ATTENTION,
    _cudnn_attention,
    _applies,
    gradient=_cudnn_attention_grad,
    is_vendor=True,
    fewest_tokens=64,
    fewest_scores=2**16,
    replaces_scores=False,
)
