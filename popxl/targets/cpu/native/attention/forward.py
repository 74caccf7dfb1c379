"""The result of an attention.

For many rows, a task takes a band of them through all keys, and widens each block of those once.
For few, the cost is in reading the keys. So a task takes one part of them where they lie, and a
second stage joins the parts.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from popxl.targets.cpu.native import isa, tasks
from popxl.targets.cpu.native.attention import tiles
from popxl.targets.cpu.native.attention.rows import (
    ABSENT,
    KEY,
    QUERY,
    VALUE,
    Kind,
    Placed,
    Row,
    Sizes,
    is_masked,
    operands_of,
)
from popxl.targets.cpu.native.attention.tiles import TILE_ROWS, Tokens, whole_vectors
from popxl.targets.cpu.native.builder import (
    BOOL,
    FLOAT,
    INDEX,
    Pointer,
    Value,
    Variable,
    array,
    constant,
    greatest,
    least,
    loop,
    repeat_while,
    select,
    when,
)
from popxl.targets.cpu.native.library import Stage, launch
from popxl.targets.cpu.native.vectors import exp, fma, for_each_vector, lanes, reduced, total, zeros
from popxl.targets.cpu.tuning import TUNING

_BLOCK, _BAND = 256, 192  # Keys and rows.
_STRIDE = _BLOCK + 16
_SHRINK = 2.0**-24  # Times any number of weights, it is at most 1.
_LOWEST = float(np.finfo(np.float32).min)


def attend(
    kind: Kind, sizes: Sizes, placed: Sequence[Placed], has_gradient: bool
) -> Sequence[Array]:
    """Return, for each group and row, the result in whole vectors, and its maximum and its sum."""
    target = isa.current()
    width = whole_vectors(kind.value_depth, target.lanes)
    results = [jax.ShapeDtypeStruct((sizes.groups, sizes.rows, n), FLOAT) for n in (width, 2)]
    is_whole = not (kind.depth % target.lanes or kind.value_depth % target.lanes)
    if sizes.rows <= TUNING.streamed_queries and is_whole and kind.hides and not has_gradient:
        height = math.ceil(sizes.rows / math.ceil(sizes.rows / (target.registers // 5)))
        # The parts follow from the shape alone, so no result depends on the number of cores.
        parts = min(-(-sizes.keys // _BLOCK), -(-TUNING.attention_tasks // sizes.groups))
        sizes = sizes._replace(band=sizes.rows, parts=parts)
        stages = [
            Stage(
                functools.partial(_attend, kind=kind, height=height, streams=True),
                sizes.groups * sizes.parts,
            ),
            Stage(
                functools.partial(_join_parts, kind=kind),
                1 if sizes.groups * sizes.rows < _BAND else sizes.groups,
            ),
        ]
        results += [jax.ShapeDtypeStruct((sizes.parts, *x.shape), FLOAT) for x in results]
    else:
        work = sizes.groups * sizes.rows * sizes.keys * (kind.depth + kind.value_depth)
        bands = max(tasks.wanted(work, TUNING.task_products) / sizes.groups, sizes.rows / _BAND)
        band = min(max(tasks.part(sizes.rows, bands, TILE_ROWS), TUNING.fewest_task_queries), _BAND)
        sizes = sizes._replace(band=band, parts=1)
        write = functools.partial(_attend, kind=kind, height=TILE_ROWS, streams=False)
        stages = [Stage(write, sizes.groups * -(-sizes.rows // band))]
    return launch(stages, sizes, operands_of(placed), results)[:2]


class _Softmax:
    """The running state of a band's rows.

    Attributes:
        scale: A factor on the weights in `mixed`, which is 1 unless that has overflowed.
    """

    def __init__(self, kind: Kind, rows: int) -> None:
        self._kind, self.width = kind, whole_vectors(kind.value_depth, lanes())
        self.mixed, self.maxima, self.sums = (array(FLOAT, rows * n) for n in (self.width, 1, 1))
        self.scale = Variable(constant(1, FLOAT))

    def start(self, rows: Value) -> None:
        """The maxima start finite, so that a block whose scores are all -inf adds zeros."""
        self.mixed.clear(rows * self.width)
        for i in loop(0, rows):
            self.maxima[i], self.sums[i] = _LOWEST, 0

    def is_finite(self, rows: Value) -> Value:
        """Whether all that they have mixed is."""
        zero = Variable(zeros())
        for k in loop(0, rows * self.width, lanes()):
            zero.value += (self.mixed + k).load(lanes()) * 0
        return total(zero.value) == 0

    def weigh(self, row: Row, i: Value, scores: Pointer, first: Value, count: Value) -> None:
        """Turn the products of row `i` with some keys into weights, and rescale what it has."""
        kind, highest, added = (
            self._kind,
            Variable(self.maxima[i].spread(lanes())),
            Variable(zeros()),
        )
        on_scores, on_powers = row.staged(kind.on_scores), row.staged(kind.on_probabilities)

        def score(key: Value, rest: Value | None) -> None:
            x, _ = on_scores((scores + key).load(lanes()), first + key, rest)
            x = x if rest is None else select(constant(range(lanes())) < rest, x, -math.inf)
            (scores + key).store(x)
            highest.value = greatest(x, highest.value)

        def power(key: Value, rest: Value | None) -> None:
            powers = exp((scores + key).load(lanes()) - maximum)
            added.value += powers
            weights, _ = on_powers(powers * self.scale.value, first + key, rest)
            is_hidden = is_masked(on_scores, first + key, rest)
            (scores + key).store(select(is_hidden, ABSENT, weights) if kind.hides else weights)

        for_each_vector(count, score)
        maximum = reduced(greatest, highest.value)
        for_each_vector(count, power)
        decay = exp((self.maxima[i] - maximum).spread(lanes()))
        self.maxima[i], self.sums[i] = maximum, self.sums[i] * decay[0] + total(added.value)
        for at in (self.mixed + (i * self.width + k) for k in loop(0, self.width, lanes())):
            at.store(at.load(lanes()) * decay)


def _attend(
    task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind, height: int, streams: bool
) -> None:
    # The last rows come first, since a causal mask leaves them the most to do.
    count = sizes.parts if streams else (sizes.rows + sizes.band - 1) // sizes.band
    group, number = task // count, task % count
    part, band = (number, 0) if streams else (constant(0), count - 1 - number)
    top = sizes.band * band
    rows, most_rows = (
        least(sizes.band, sizes.rows - top),
        (TUNING.streamed_queries if streams else _BAND) + height,
    )
    padded, depth = (rows + height - 1) // height * height, whole_vectors(kind.depth, lanes())

    def row(i: Value) -> Row:
        return Row(kind, sizes, arrays, group, top + least(i, rows - 1))

    keys, values = (
        Tokens(*row(constant(0)).tokens(x), n, kind.layouts[x].dtype)
        for x, n in ((KEY, kind.depth), (VALUE, kind.value_depth))
    )
    queries, scores, ends = (
        array(FLOAT, most_rows * depth),
        array(FLOAT, height * _STRIDE),
        array(INDEX, most_rows),
    )
    softmax, panels, widened = (
        _Softmax(kind, most_rows),
        array(FLOAT, _BLOCK * depth),
        array(FLOAT, _BLOCK * whole_vectors(kind.value_depth, lanes())),
    )
    for i in loop(0, padded):
        tiles.widen(
            Tokens(row(i).own(QUERY), 0, kind.depth, kind.layouts[QUERY].dtype),
            1,
            queries + i * depth,
        )

    def needed(first: Value | int, end: Value, count: Value) -> Value:
        longest = Variable(constant(0))
        for i in loop(first, end):
            longest.value = greatest(longest.value, ends[i])
        return least((longest.value + lanes() - 1) // lanes() * lanes(), count)

    def visit(first: Value, count: Value, skips: Value) -> None:
        for i in loop(0, padded):
            ends[i] = select(skips, row(i).seen(first, count), count)
        block = values + first
        if not streams:
            tiles.transpose(keys + first, longest := needed(0, padded, count), panels)
            block = tiles.widen(block, longest, widened)
        for tile in loop(0, padded, height):
            with when((length := needed(tile, tile + height, count)) > 0):
                if streams:
                    tiles.times_tokens(
                        queries + tile * depth, height, keys + first, length, scores, _STRIDE, block
                    )
                else:
                    tiles.times_panels(
                        queries + tile * depth,
                        panels,
                        length,
                        scores,
                        depth=kind.depth,
                        stride=_STRIDE,
                    )
                for i in loop(tile, tile + height):
                    softmax.weigh(row(i), i, scores + (i - tile) * _STRIDE, first, length)
                tiles.mix(
                    softmax.mixed + tile * softmax.width,
                    height,
                    scores,
                    (_STRIDE, 1),
                    block,
                    length,
                    kind.hides,
                )

    # If a hidden score turns out to count, all is done again with none skipped. If a sum may have
    # overflowed, it is done again with smaller weights.
    skips, is_due = (
        Variable(constant(kind.hides or kind.bound is not None, BOOL)),
        Variable(constant(True, BOOL)),
    )
    with repeat_while(lambda: is_due.value):
        softmax.start(padded)
        for first in loop(part * _BLOCK, sizes.keys, sizes.parts * _BLOCK):
            visit(first, least(_BLOCK, sizes.keys - first), skips.value)
        is_due.value = constant(False, BOOL)
        for i in loop(0, rows):
            is_due.value |= skips.value & ~row(i).may_skip(softmax.maxima[i])
        skips.value &= ~is_due.value
        with when((softmax.scale.value == 1) & ~softmax.is_finite(rows)):
            softmax.scale.value, is_due.value = constant(_SHRINK, FLOAT), constant(True, BOOL)

    for i in loop(0, rows):
        at = (part * sizes.groups + group) * sizes.rows + top + i
        mixed, statistics = arrays[-2] + at * softmax.width, arrays[-1] + 2 * at
        statistics[0], statistics[1] = softmax.maxima[i], softmax.sums[i]
        factor = reciprocal(kind, softmax.sums[i]) / softmax.scale.value
        for k in loop(0, softmax.width, lanes()):
            (mixed + k).store((softmax.mixed + (i * softmax.width + k)).load(lanes()) * factor)


def reciprocal(kind: Kind, total: Value) -> Value:
    """Return what turns a row's powers into probabilities. Its sum is 0 if it sees no key."""
    return select(total == 0, constant(0 if kind.hides else math.nan, FLOAT), 1 / total)


def _join_parts(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    (result, _, mixed, statistics), width, rows = (
        arrays[-4:],
        kind.value_depth,
        sizes.groups * sizes.rows,
    )
    own = select(rows < _BAND, rows, sizes.rows)
    for row in loop(task * own, (task + 1) * own):
        highest, weight = Variable(constant(_LOWEST, FLOAT)), Variable(constant(0, FLOAT))
        for at in loop(row, sizes.parts * rows, rows):
            highest.value = greatest(statistics[2 * at], highest.value)

        def weight_of(at: Value) -> Value:
            return (
                exp((statistics[2 * at] - highest.value).spread(lanes())) * statistics[2 * at + 1]
            )

        for at in loop(row, sizes.parts * rows, rows):
            weight.value += weight_of(at)[0]
        (sums := result + row * width).clear(width)
        for at in loop(row, sizes.parts * rows, rows):
            with when(statistics[2 * at + 1] != 0):
                share = weight_of(at) * reciprocal(kind, weight.value)
                for k in loop(0, width, lanes()):
                    part = (mixed + (at * width + k)).load(lanes())
                    (sums + k).store(fma(share, part, (sums + k).load(lanes())))
