"""The gradients of an attention.

A group's blocks of keys are dealt out into *parts*, and so are its bands of rows. A task takes one
part of each, and there are as many rounds as parts, so that every pair meets once. No two tasks of
a round share a key or a row. So they add to the gradients in place, and always in the same order.
"""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from popxl.targets.cpu.native import isa
from popxl.targets.cpu.native.attention import tiles
from popxl.targets.cpu.native.attention.forward import reciprocal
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
    FLOAT,
    Pointer,
    Value,
    Variable,
    array,
    constant,
    least,
    loop,
    select,
    when,
)
from popxl.targets.cpu.native.library import Stage, launch
from popxl.targets.cpu.native.vectors import exp, fma, for_each_vector, lanes, total, zeros

_BLOCK, _BAND = 64, 96  # Keys and rows.
_STRIDE = _BLOCK + 16
# The parts follow from the shape alone, so no result depends on the number of cores.
_TASKS, _MOST_PARTS, _FEWEST_IN_A_PART = 128, 8, 2


def gradients(
    kind: Kind, sizes: Sizes, placed: Sequence[Placed], result: Array, statistics: Array
) -> Sequence[Array]:
    """Return those of the rows, the keys and the values of each group, in whole vectors."""
    depth, value_depth = (
        whole_vectors(n, isa.current().lanes) for n in (kind.depth, kind.value_depth)
    )
    most = min(sizes.keys // _BLOCK, sizes.rows // _BAND) // _FEWEST_IN_A_PART
    parts = max(min(-(-_TASKS // sizes.groups), _MOST_PARTS, most), 1)
    shapes = (sizes.rows, depth), (sizes.keys, depth), (sizes.keys, value_depth), (sizes.rows,)
    results = [jax.ShapeDtypeStruct((sizes.groups, *shape), FLOAT) for shape in shapes]
    stages = [
        Stage(functools.partial(_start_rows, kind=kind), sizes.groups * -(-sizes.rows // _BAND)),
        Stage(functools.partial(_attend_backward, kind=kind), sizes.groups * parts, rounds=parts),
    ]
    operands = [*operands_of(placed), result, statistics]
    return launch(stages, sizes._replace(parts=parts), operands, results)[:3]


def _widen_own(row: Row, kind: Kind, operand: int, depth: int, target: Pointer) -> None:
    tiles.widen(Tokens(row.own(operand), 0, depth, kind.layouts[operand].dtype), 1, target)


def _start_rows(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    """Clear each row's gradient, and write the mean gradient of its probabilities."""
    result, _, d_queries, _, _, means = arrays[-6:]
    depth, width = (whole_vectors(n, lanes()) for n in (kind.depth, kind.value_depth))
    group, top, grad = task % sizes.groups, task // sizes.groups * _BAND, array(FLOAT, width)
    for i in loop(top, least(top + _BAND, sizes.rows)):
        at, mean = group * sizes.rows + i, Variable(zeros())
        (d_queries + at * depth).clear(depth)
        row = Row(kind, sizes, arrays, group, i)
        _widen_own(row, kind, len(kind.layouts) - 1, kind.value_depth, grad)

        # This is the softmax gradient's sum over the keys, with the two products swapped.
        def add(k: Value, rest: Value | None) -> None:
            own = (result + (at * width + k)).load(lanes(), rest)
            mean.value = fma(own, (grad + k).load(lanes()), mean.value)

        for_each_vector(kind.value_depth, add)
        means[at] = total(mean.value)


def _attend_backward(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    depth, width = (whole_vectors(n, lanes()) for n in (kind.depth, kind.value_depth))
    part, group = task % sizes.parts, task // sizes.parts % sizes.groups
    turn = task // (sizes.parts * sizes.groups)
    statistics, d_queries, d_keys, d_values, means = arrays[-5:]
    statistics, means = statistics + 2 * group * sizes.rows, means + group * sizes.rows
    queries, grads = (Tokens(array(FLOAT, _BAND * n), n, n) for n in (depth, width))
    d_tile = array(FLOAT, TILE_ROWS * depth)
    row = functools.partial(Row, kind, sizes, arrays, group)
    keys, values = (
        Tokens(*row(constant(0)).tokens(x), n, kind.layouts[x].dtype)
        for x, n in ((KEY, kind.depth), (VALUE, kind.value_depth))
    )
    key_panels, value_panels, key_rows, d_key, d_value = (
        array(FLOAT, _STRIDE * n) for n in (depth, width, depth, depth, width)
    )
    weights, d_scores = array(FLOAT, _BAND * _STRIDE), array(FLOAT, _BAND * _STRIDE)
    for each in weights, d_scores:
        each.clear(_BAND * _STRIDE)

    def differentiate(i: Value, at: Value, first: Value, count: Value) -> None:
        """Replace row `i`'s two products by its weights, and by the gradients of the first."""
        on_scores, on_probabilities = (
            row(i).staged(stages) for stages in (kind.on_scores, kind.on_probabilities)
        )
        maximum, factor, mean = statistics[2 * i], reciprocal(kind, statistics[2 * i + 1]), means[i]

        def vector(key: Value, rest: Value | None) -> None:
            places = weights + (at + key), d_scores + (at + key)
            scores, to_products = on_scores(places[0].load(lanes()), first + key, rest)
            probabilities = exp(scores - maximum) * factor
            kept, to_probabilities = on_probabilities(probabilities, first + key, rest)
            grad = to_products(probabilities * (to_probabilities(places[1].load(lanes())) - mean))
            is_hidden = is_masked(on_scores, first + key, rest)
            for place, x in zip(places, (kept, grad), strict=True):
                place.store(select(is_hidden, ABSENT, x + 0) if kind.hides else x)

        for_each_vector(count, vector)

    def visit(top: Value, end: Value, first: Value, count: Value, block: Tokens) -> None:
        for tile in loop(top, end, TILE_ROWS):
            at = (tile - top) * _STRIDE
            for i in loop(tile, tile + TILE_ROWS):
                own = row(least(i, end - 1))
                _widen_own(own, kind, QUERY, kind.depth, (queries + (i - top)).first)
                _widen_own(
                    own, kind, len(kind.layouts) - 1, kind.value_depth, (grads + (i - top)).first
                )
            tiles.times_panels(
                (queries + (tile - top)).first,
                key_panels,
                count,
                weights + at,
                depth=kind.depth,
                stride=_STRIDE,
            )
            tiles.times_panels(
                (grads + (tile - top)).first,
                value_panels,
                count,
                d_scores + at,
                depth=kind.value_depth,
                stride=_STRIDE,
            )
            for i in loop(tile, least(tile + TILE_ROWS, end)):
                differentiate(i, (i - top) * _STRIDE, first, count)
            d_tile.clear(TILE_ROWS * depth)
            tiles.mix(d_tile, TILE_ROWS, d_scores + at, (_STRIDE, 1), block, count, kind.hides)
            own_rows = d_queries + (group * sizes.rows + tile) * depth
            _add(own_rows, d_tile, least(TILE_ROWS, end - tile) * depth)
        for key in loop(0, count, TILE_ROWS):
            for sums, factors, tokens in (d_value, weights, grads), (d_key, d_scores, queries):
                tiles.mix(
                    sums + key * tokens.depth,
                    TILE_ROWS,
                    factors + key,
                    (1, _STRIDE),
                    tokens,
                    end - top,
                    kind.hides,
                )

    for first in loop(part * _BLOCK, sizes.keys, sizes.parts * _BLOCK):
        count = least(_BLOCK, sizes.keys - first)
        tiles.transpose(keys + first, count, key_panels)
        tiles.transpose(values + first, count, value_panels)
        block = tiles.widen(keys + first, count, key_rows)
        d_key.clear(_STRIDE * depth)
        d_value.clear(_STRIDE * width)
        for band in loop((part + turn) % sizes.parts * _BAND, sizes.rows, sizes.parts * _BAND):
            top, end = Variable(sizes.rows), Variable(constant(0))
            for i in loop(band, least(band + _BAND, sizes.rows)):
                # A gradient that is not finite spreads behind a mask that does not hide.
                is_finite = (means[i] - means[i] == 0) | (kind.hides and kind.bound is None)
                with when(
                    (row(i).seen(first, count) > 0)
                    | ~(row(i).may_skip(statistics[2 * i]) & is_finite)
                ):
                    # All rows of a tile add to their gradients, so each must be differentiated.
                    top.value = least(top.value, tile := i - i % TILE_ROWS)
                    end.value = least(tile + TILE_ROWS, sizes.rows)
            with when(end.value > 0):
                visit(top.value, end.value, first, count, block)
        for result, sums, n in (d_keys, d_key, depth), (d_values, d_value, width):
            own_keys = result + (group * sizes.keys + first) * n
            with when(turn == 0):
                own_keys.clear(count * n)
            _add(own_keys, sums, count * n)


def _add(totals: Pointer, terms: Pointer, count: Value) -> None:
    for k in loop(0, count, lanes()):
        (totals + k).store((totals + k).load(lanes()) + (terms + k).load(lanes()))
