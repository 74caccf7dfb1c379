"""The ways to tell cuDNN about the masks of an attention, and when each gives the right values.

| Way | For | cuDNN skips |
|---|---|---|
| `Implicit` | No mask, or a constant causal one | The blocks of the future |
| `Lengths` | Also masks of the keys alone, if they hide just the end | The padding too |
| `Bias` | Any masks | The future, if its mask is -inf |

None is quite what the program wrote: cuDNN leaves out a score that the program only lowers, and
lowers one that the program replaces. That makes no difference if the score lies so far below the
rest of its row that its probability is 0 either way. So each way has a `margin`: how far below the
highest offset of their row it knows all such masks to be.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from popxl.core.op import Shape
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.form import Causal, Combine, Form, Scale, Select, Stage
from popxl.targets.gpu.cudnn import Call, Layout

# A mask this low is meant to hide its scores. It is a little above -1e4 in bfloat16.
_HIDING = -9e3
# The lowest bias. cuDNN gives NaN when it subtracts huge ones from each other.
_FLOOR = -(2.0**15)
# A row is moved to 0 if its highest offset is further from it. Others keep their exact values.
_DRIFT = 16


def check_stages(form: Form) -> None:
    """Raise `NoMatch` unless the stages amount to a scale and masks."""
    if form.on_probabilities:
        raise NoMatch("cuDNN cannot scale the probabilities, or drop those that the program would")
    for stage in form.on_scores:
        if isinstance(stage, Scale):
            is_possible = 0 < stage.factor < math.inf
        elif _replaces(stage):
            # Another mask could push the scores that are kept as low as a finite fill.
            is_possible = _fill(form, stage) <= (_HIDING if len(masks_of(form)) == 1 else -math.inf)
        else:
            is_added = isinstance(stage, Combine) and stage.operation in ("add", "sub")
            is_possible = is_added or isinstance(stage, Causal)
        if not is_possible:
            raise NoMatch(f"cuDNN takes a scale and a bias, and {stage} is neither")


def masks_of(form: Form) -> list[Stage]:
    """Return the stages that are not scales."""
    return [stage for stage in form.on_scores if not isinstance(stage, Scale)]


def scale_of(stages: Sequence[Stage]) -> float:
    """Return the product of the scales."""
    return math.prod(stage.factor for stage in stages if isinstance(stage, Scale))


def _replaces(stage: Stage) -> bool:
    return isinstance(stage, Select) or (isinstance(stage, Causal) and not stage.is_added)


def _fill(form: Form, mask: Any) -> float:
    """Return the fill of a `Causal` or a `Select` as the softmax sees it."""
    return mask.fill * scale_of(form.on_scores[form.on_scores.index(mask) :])


class _Whole(NamedTuple):
    """All the scores, as one tile."""

    shape: Shape
    sides: Sequence[Array]

    def side(self, position: int) -> Array:
        return self.sides[position]

    def indices(self, axis: int) -> Array:
        return jnp.indices(self.shape, np.int32, sparse=True)[axis]


class Implicit:
    """The way without any array, and the base of the others.

    Attributes:
        diagonal: The mask that cuDNN's own causal one can stand for.
        others: The rest of the masks.
        is_exact: Whether the margin is infinite, whatever the operands are.
    """

    def __init__(self, form: Form, sides: Sequence[Array], layout: Layout) -> None:
        self.form, self.sides, self.layout, masks = form, sides, layout, masks_of(form)
        self.diagonal = next(filter(self._is_the_diagonal, masks), None)
        self.others = [mask for mask in masks if mask is not self.diagonal]
        self._future = _fill(form, self.diagonal) if self.diagonal else -math.inf
        self.is_exact = not self.others and self._future == -math.inf

    def margin(self) -> Any:
        """Return the margin, which is not above 0 if this way will not do."""
        return np.float32(-self._future)

    def forward(self, factors: Sequence[Array]) -> tuple[Array, Array]:
        """As `Call.forward`."""
        return self._call().forward(factors)

    def backward(self, factors: Sequence[Array], *saved: Array) -> list[Array]:
        """As `Call.backward`."""
        return self._call().backward(factors, *saved)

    def _call(self) -> Call:
        return Call(scale_of(self.form.on_scores), self.diagonal is not None)

    def _is_the_diagonal(self, mask: Stage) -> bool:
        queries, keys = self.form.shape[-2:]
        is_square = isinstance(mask, Causal) and mask.offset == 0 and queries == keys
        return is_square and _fill(self.form, mask) <= _HIDING

    def _offsets(self, queries: int, without: Stage | None = None) -> Array:
        """Return what the stages make of scores of 0, with a size of 1 where all are alike."""
        *batch, _, keys = self.form.shape
        shapes = [side.shape for side in self.sides]
        x = jnp.zeros(jnp.broadcast_shapes((*[1] * len(batch), queries, keys), *shapes), np.float32)
        for stage in self.form.on_scores:
            if stage is not without:
                x = stage(x, _Whole(self.form.shape, self.sides))
        return x


class Lengths(Implicit):
    """Gives each sequence's number of keys."""

    def margin(self) -> Array:
        """As in `Implicit`."""
        offsets, is_kept = self._offsets(1, self.diagonal), self._is_kept()
        highest = jnp.where(is_kept, self._future, offsets).max()
        is_padding = (
            ((offsets == 0) == is_kept).all() & is_kept[..., 0].all() & (highest <= _HIDING)
        )
        return jnp.where(is_padding, jnp.minimum(-highest, super().margin()), 0)

    def backward(self, factors: Sequence[Array], *saved: Array) -> list[Array]:
        """cuDNN need not write the gradients of the keys that it skips."""
        of_query, *of_keys = super().backward(factors, *saved)
        is_kept = self.layout.merged_side(self._is_kept().mT)
        return [of_query, *(jnp.where(is_kept, x, 0) for x in of_keys)]

    def _call(self) -> Call:
        return super()._call()._replace(lengths=self.layout.merged_side(self._lengths()))

    def _lengths(self) -> Array:
        return (self._offsets(1, self.diagonal) == 0).sum(-1, np.int32, keepdims=True)

    def _is_kept(self) -> Array:
        return jnp.arange(self.form.shape[-1], dtype=np.int32) < self._lengths()


class Bias(Implicit):
    """Gives an offset for each score, in half precision."""

    def margin(self) -> Array:
        """As in `Implicit`."""
        offsets, highest = self._centred()
        fills = [_fill(self.form, mask) for mask in masks_of(self.form) if _replaces(mask)]
        changed = jnp.float32(max([_FLOOR, *fills]))
        if any(side.dtype == np.float32 for side in self.sides):
            is_rounded = offsets.astype(self.form.dtype._native) != offsets
            changed = jnp.maximum(changed, jnp.where(is_rounded, offsets, _FLOOR).max())
        # A row without any key gives zeros in `ops.attention`, but otherwise NaN.
        is_usual = highest < np.inf if self.form.is_one_op else jnp.isfinite(highest)
        return jnp.where(is_usual.all(), -changed - _DRIFT, 0)

    def forward(self, factors: Sequence[Array]) -> tuple[Array, Array]:
        """As in `Implicit`."""
        query, *others = factors
        result, logs = super().forward([self._if_it_counts(query), *others])
        return self._if_it_has_keys(result), logs

    def backward(self, factors: Sequence[Array], *saved: Array) -> list[Array]:
        """As in `Implicit`."""
        (query, *others), (logs, result, grad) = factors, saved
        factors, grad = [self._if_it_counts(query), *others], self._if_it_has_keys(grad)
        of_query, *of_keys = super().backward(factors, logs, result, grad)
        return [self._if_it_counts(of_query), *of_keys]

    def _call(self) -> Call:
        bias = self.layout.merged_side(self._centred()[0].astype(self.form.dtype._native))
        is_causal = self.diagonal is not None and self._future == -math.inf
        return super()._call()._replace(is_causal=is_causal, bias=bias)

    def _centred(self) -> tuple[Array, Array]:
        """Return the offsets with each row's highest near 0, and where that highest was.

        A row of padding at -1e9 would otherwise lose its scores in cuDNN's float32 log-sum-exp.
        """
        offsets = self._offsets(self.form.shape[-2])
        highest = offsets.max(-1, keepdims=True)
        centred = jnp.maximum(offsets - jnp.where(abs(highest) > _DRIFT, highest, 0), _FLOOR)
        return jnp.where(highest == -np.inf, 0, centred), highest

    def _if_it_has_keys(self, rows: Array) -> Array:
        if not self.form.is_one_op:
            return rows
        return jnp.where(self.layout.merged_side(self._centred()[1] == -np.inf), 0, rows)

    def _if_it_counts(self, query: Array) -> Array:
        """A row that is wholly replaced by a finite fill has equal scores, whatever its query."""
        mask = self.others[0]
        if not isinstance(mask, Select) or mask.fill == -math.inf:
            return query
        is_kept = (self.sides[mask.side] == mask.keeps).any(-1, keepdims=True)
        return jnp.where(self.layout.merged_side(is_kept), query, 0)


def ways_for(form: Form, sides: Sequence[Array], layout: Layout) -> list[Implicit]:
    """Return the ways that may do, the fastest first."""
    implicit = Implicit(form, sides, layout)
    if not implicit.others:
        return [implicit]
    is_of_keys = all(x.shape[-2] == 1 and layout.is_the_same_for_all_heads(x.shape) for x in sides)
    if is_of_keys and not any(isinstance(mask, Causal) for mask in implicit.others):
        return [Lengths(form, sides, layout), Bias(form, sides, layout)]
    return [Bias(form, sides, layout)]
