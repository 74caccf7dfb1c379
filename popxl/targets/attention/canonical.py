"""Bringing an attention into the `Form`: a chain of ops, or a use of `ops.attention`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from popxl import dtypes
from popxl.core.op import Shape
from popxl.ops.activations import _tanh
from popxl.ops.arithmetic import _add, _div, _mul, _sub
from popxl.ops.cast import _cast
from popxl.ops.comparison import _where
from popxl.ops.einsum import _terms
from popxl.ops.matmul import _matmul
from popxl.ops.random import _dropout, _shaped_dropout
from popxl.ops.shape import _reshape, _transpose
from popxl.ssa.ir import Temp
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention import form
from popxl.targets.attention.axes import (
    Axes,
    Frame,
    Placed,
    Run,
    broadcast_against,
    reshaped,
    row_major,
)
from popxl.targets.attention.chain import Chain, Link
from popxl.targets.attention.constants import Constants
from popxl.targets.attention.form import Form, Stage

_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)


@dataclass(eq=False)
class Attention:
    """An attention in its form, and the temporaries of the program that it takes and gives.

    Attributes:
        factors: The query, the key and the value.
        sides: Those that broadcast against the scores are placed. Seeds are not.
        result: Its `temp` has only the type, if nothing reads it.
        grads: Those that are read, by their position in `factors`.
    """

    form: Form
    frame: Frame
    factors: Sequence[Placed]
    sides: Sequence[Placed | Temp]
    result: Placed
    grad: Temp | None = None
    grads: dict[int, Temp] = field(default_factory=dict)


def of_chain(chain: Chain, constants: Constants) -> Attention:
    """Return the attention that `chain` computes."""
    (first, *before), (*after, second) = chain.before, chain.after
    links = [first, *before, *after, second]
    if any(t.dtype not in _FLOATS for x in links for t in (x.types[x.position], x.result)):
        raise NoMatch("it is not all in float32, float16 or bfloat16")

    # Each link is paired with the axes of its result.
    on_scores: list[tuple[Link, Axes]] = []
    on_probabilities: list[tuple[Link, Axes]] = []
    axes = row_major(chain.scores)
    for link in reversed(before):
        on_scores.insert(0, (link, axes))
        axes = _moved(link, axes, backward=True)
    factors = _place_factors(first, axes)
    axes = row_major(chain.scores)
    for link in after:
        axes = _moved(link, axes, backward=False)
        on_probabilities.append((link, axes))
    value, result_axes = _place_value(second, axes)

    def has_keys(placed: Placed) -> bool:
        return any(run.stride == 1 for axis in placed.axes for run in axis)

    order = (1, 0, 2) if has_keys(factors[0]) else (0, 1, 2)
    query, key = factors[order[0]], factors[order[1]]
    if has_keys(query) or not has_keys(key):
        raise NoMatch("its softmax is not over the rows of one of the product's operands")
    views = [query.axes, key.axes, value.axes, *(a for _, a in (*on_scores, *on_probabilities))]
    frame = Frame(chain.scores, views, shared=(key.axes, value.axes))

    stages = _Stages(frame, constants)
    casts = [link.result.dtype for link in after if link.op is _cast]
    if any(dtype is not dtypes.float32 and dtype is not casts[-1] for dtype in casts):
        raise NoMatch("its probabilities are rounded by a cast and then widened again")
    scaled = [stages.rounding(first), *(stages.on_scores(*pair) for pair in on_scores)]
    weighted = [stages.on_probabilities(*pair) for pair in on_probabilities]
    shape, dtype = second.result.shape, second.result.dtype
    return Attention(
        Form(frame.shape, (*filter(None, scaled),), (*filter(None, weighted),), dtype, False),
        frame,
        (query, key, value),
        stages.sides,
        Placed(chain.result or Temp(shape, dtype), result_axes),
        chain.grad,
        {order[i]: grad for i, grad in chain.grads.items()},
    )


def of_op(link: Link, result: Temp | None, constants: Constants) -> Attention:
    """Return the attention that a use of `ops.attention` computes, without its gradient."""
    query, key, value, *masks = link.operands.values()
    if query.dtype not in _FLOATS:
        raise NoMatch("it is not in float32, float16 or bfloat16")
    (*batch, heads, queries, _), (groups, keys) = query.shape, key.shape[-3:-1]
    if queries <= heads // groups:
        raise NoMatch("it has too few queries")
    scores = (*batch, heads, queries, keys)
    axes = row_major(scores)
    grouped = reshaped(axes, (*batch, groups, heads // groups, queries, keys))

    def place(temp: Temp, leading: Axes) -> Placed:
        return Placed(temp, (*leading, (Run(temp.shape[-1], 0),)))

    shared = [place(temp, (*grouped[:-3], axes[-1])) for temp in (key, value)]
    frame = Frame(scores, [grouped], [placed.axes for placed in shared])
    stages = _Stages(frame, constants)
    on_scores: list[Stage] = [form.Scale(link.attrs["scale"])]
    for mask in masks:
        side = broadcast_against(mask, axes)
        is_added = mask.dtype is not dtypes.bool
        on_scores.append(stages.add(side, 1) if is_added else stages.select(side, True, -math.inf))
    if link.attrs["is_causal"]:
        on_scores.append(form.Causal(0, -math.inf, is_added=False))
    return Attention(
        Form(frame.shape, tuple(on_scores), (), query.dtype, is_one_op=True),
        frame,
        (place(query, axes[:-1]), *shared),
        stages.sides,
        place(result or Temp(link.result.shape, query.dtype), axes[:-1]),
    )


def _moved(link: Link, axes: Axes, backward: bool) -> Axes:
    """Return the axes on the other side of `link`."""
    if link.op is _transpose:
        order = link.attrs["permutation"]
        return tuple(axes[i] for i in (np.argsort(order) if backward else order))
    # An elementwise op may add axes of size 1, which is a reshape too.
    return reshaped(axes, (link.types[link.position] if backward else link.result).shape)


def _labels(product: Link) -> list[list[str | int]]:
    """Name the axes of a product's two operands and of its result. Batch axes get numbers."""
    shapes: list[Shape] = [t.shape for t in (*product.types, product.result)]
    if product.op is _matmul:
        terms = [".mk", ".kn", ".mn"]
    else:
        operands, result = _terms(product.attrs["equation"])
        terms = [*operands, result]
    labels: list[list[str | int]] = []
    for term, shape in zip(terms, shapes, strict=True):
        head, _, tail = term.partition(".")
        labels.append([*head, *range(len(head + tail) - len(shape), 0), *tail])
        if len(set(labels[-1])) != len(shape) or len(labels[-1]) != len(shape):
            raise NoMatch("one of its products takes a vector or a diagonal")
    return labels


def _place(temp: Temp, labels: Sequence[str | int], runs: dict[str | int, Sequence[Run]]) -> Placed:
    """Place an operand of a product. The one label that is not in `runs` is its depth."""
    axes = [
        (Run(size, 0),) if label not in runs else tuple(runs[label]) if size > 1 else ()
        for label, size in zip(labels, temp.shape, strict=True)
    ]
    sizes = tuple(math.prod(run.size for run in axis) for axis in axes)
    if sizes != temp.shape or sum(label not in runs for label in labels) != 1:
        raise NoMatch("one of its products does more than multiply a matrix for each head")
    return Placed(temp, tuple(axes))


def _place_factors(product: Link, scores: Axes) -> list[Placed]:
    *labels, result = _labels(product)
    runs = dict[str | int, Sequence[Run]](zip(result, scores, strict=True))
    summed = [
        [
            pair
            for pair in zip(labels[i], product.types[i].shape, strict=True)
            if pair[0] not in runs
        ]
        for i in (0, 1)
    ]
    if summed[0] != summed[1]:
        raise NoMatch("the operands of its first product are not summed over the same axis")
    return [_place(product.operands[i], labels[i], runs) for i in (0, 1)]


def _place_value(product: Link, weights: Axes) -> tuple[Placed, Axes]:
    """Return the value, and the axes of the result."""
    labels, other = _labels(product), 1 - product.position
    runs = dict[str | int, Sequence[Run]](zip(labels[product.position], weights, strict=True))
    value = _place(product.operands[other], labels[other], runs)
    summed = [label for label in runs if label not in labels[2] and runs[label]]
    keys = [axis for axis in value.axes if len(axis) == 1 and axis[0].stride == 1]
    if [runs[label] for label in summed] != keys or not keys:
        raise NoMatch("its second product does not sum over the axis of the softmax")
    return value, _place(Temp(product.result.shape, value.temp.dtype), labels[2], runs).axes


class _Stages:
    """Turns links into stages, and collects their sides. A link that needs no stage gives None."""

    def __init__(self, frame: Frame, constants: Constants) -> None:
        self._frame, self._constants = frame, constants
        self.sides: list[Placed | Temp] = []

    def on_scores(self, link: Link, axes: Axes) -> Stage | None:
        if link.op is _cast:
            return self.rounding(link)
        if link.op is _tanh:
            return form.Tanh()
        if link.op in (_add, _sub):
            side = broadcast_against(link.operands[1 - link.position], axes)
            return self.add(side, 1 if link.op is _add else -1)
        return self._on_either(link, axes)

    def on_probabilities(self, link: Link, axes: Axes) -> Stage | None:
        if link.op is _cast:
            return None  # The product that follows takes them with more precision instead.
        if link.op in (_dropout, _shaped_dropout):
            drawn = broadcast_against(Temp(link.attrs["shape"], dtypes.bool), axes)
            seed = self._side(link.operands[1])
            return form.Dropout(seed, link.attrs["p"], self._frame.strides(drawn.axes))
        stage = self._on_either(link, axes)
        if isinstance(stage, form.Select | form.Causal) and stage.fill != 0:
            raise NoMatch("some of its probabilities are replaced by something else than 0")
        return stage

    def rounding(self, link: Link) -> Stage | None:
        """Return the stage for a cast, or for a product that is asked for in another type."""
        dtype = link.result.dtype
        return None if dtype in (dtypes.float32, link.types[0].dtype) else form.Round(dtype)

    def add(self, side: Placed, sign: int) -> Stage:
        """Return the stage that adds or subtracts `side`."""
        if causal := self._causal(side, lambda mask: mask == 0):
            offset, hidden = causal
            if (hidden == hidden[0]).all():
                return form.Causal(offset, sign * float(hidden[0]), is_added=True)
        return form.Combine("add" if sign > 0 else "sub", self._side(side))

    def select(self, side: Placed, keeps: bool, fill: float) -> Stage:
        """Return the stage that puts `fill` wherever `side` is not `keeps`."""
        if causal := self._causal(side, lambda mask: mask == keeps):
            return form.Causal(causal[0], fill, is_added=False)
        return form.Select(self._side(side), keeps, fill)

    def _on_either(self, link: Link, axes: Axes) -> Stage | None:
        if link.op in (_reshape, _transpose):
            return None
        if link.op is _where:
            other = link.operands.get(3 - link.position)
            if other is None or (fill := self._constants.number(other)) is None:
                raise NoMatch("`where` replaces scores by something else than one constant")
            return self.select(broadcast_against(link.operands[0], axes), link.position == 1, fill)
        if link.op not in (_mul, _div) or (link.op is _div and link.position):
            raise NoMatch(f"`{link.op.name}` is on the wrong side of its softmax")
        factor = link.operands[1 - link.position]
        if number := self._constants.number(factor):
            return form.Scale(number if link.op is _mul else 1 / number)
        if link.op is _div and factor.nelms > 1:
            raise NoMatch("its scores are divided by more than one number")
        return form.Combine(link.op.name, self._side(broadcast_against(factor, axes)))

    def _side(self, side: Placed | Temp) -> int:
        """Return the position of a new side."""
        self.sides.append(side)
        return len(self.sides) - 1

    def _causal(
        self, side: Placed, is_visible: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[int, np.ndarray] | None:
        """If `side` is a constant causal mask, return its offset and the elements that hide."""
        is_square = self._frame.spec(side).shape[-2:] == self._frame.shape[-2:]
        if not is_square or (data := self._constants.of(side.temp)) is None:
            return None
        mask = self._frame.array(data, side.axes)
        visible = is_visible(mask)
        offset = int(visible[..., 0, :].sum(-1).min()) - 1
        triangle = np.tri(mask.shape[-2], mask.shape[-1], offset, dtype=bool)
        if offset < 0 or triangle.all() or (visible != triangle).any():
            return None
        return offset, mask[~visible]
