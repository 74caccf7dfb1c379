"""The gradients of an attention.

A task takes every so many blocks of a group's keys through all of its rows. So it alone has the
gradients of those keys and values, and adds up a part of the query's gradient in memory of its own.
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
_TASKS, _MOST_PARTS, _FEWEST_BLOCKS = 128, 8, 2


def gradients(
    kind: Kind, sizes: Sizes, placed: Sequence[Placed], result: Array, statistics: Array
) -> Sequence[Array]:
    """Return those of the rows, the keys and the values of each group, in whole vectors."""
    depth, value_depth = (
        whole_vectors(n, isa.current().lanes) for n in (kind.depth, kind.value_depth)
    )
    parts = max(
        min(-(-_TASKS // sizes.groups), _MOST_PARTS, sizes.keys // (_FEWEST_BLOCKS * _BLOCK)), 1
    )
    rows = sizes.rows + -sizes.rows % TILE_ROWS
    shapes = [
        (parts, rows, depth),
        (sizes.keys, depth),
        (sizes.keys, value_depth),
        (rows, depth),
        (rows, value_depth),
        (rows,),
    ]
    results = [jax.ShapeDtypeStruct((sizes.groups, *shape), FLOAT) for shape in shapes]
    stages = [
        Stage(functools.partial(_widen_rows, kind=kind), sizes.groups * -(-rows // _BAND)),
        Stage(functools.partial(_attend_backward, kind=kind), sizes.groups * parts),
    ]
    operands = [*operands_of(placed), result, statistics]
    query, key, value, *_ = launch(
        stages, sizes._replace(band=rows, parts=parts), operands, results
    )
    return (
        functools.reduce(jax.lax.add, (query[:, i, : sizes.rows] for i in range(parts))),
        key,
        value,
    )


def _widen_rows(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    """Write each row's query and gradient as float32, and its probabilities' mean gradient."""
    result, *_, queries, grads, means = arrays[-8:]
    depth, width = (whole_vectors(n, lanes()) for n in (kind.depth, kind.value_depth))
    group, top = task % sizes.groups, task // sizes.groups * _BAND
    for i in loop(top, least(top + _BAND, sizes.band)):
        number, at, mean = least(i, sizes.rows - 1), group * sizes.band + i, Variable(zeros())
        row = Row(kind, sizes, arrays, group, number)
        for operand, n, target in (
            (QUERY, kind.depth, queries + at * depth),
            (len(kind.layouts) - 1, kind.value_depth, grads + at * width),
        ):
            tiles.widen(Tokens(row.own(operand), 0, n, kind.layouts[operand].dtype), 1, target)
        # This is the softmax gradient's sum over the keys, with the two products swapped.
        own = result + (group * sizes.rows + number) * width
        for_each_vector(
            kind.value_depth,
            lambda k, rest: setattr(
                mean,
                "value",
                fma(
                    (own + k).load(lanes(), rest),
                    (grads + (at * width + k)).load(lanes()),
                    mean.value,
                ),
            ),
        )
        means[at] = total(mean.value)


def _attend_backward(task: Value, sizes: Sizes, *arrays: Pointer, kind: Kind) -> None:
    depth, width = (whole_vectors(n, lanes()) for n in (kind.depth, kind.value_depth))
    group, part = task // sizes.parts, task % sizes.parts
    statistics, d_queries, d_keys, d_values, *widened, means = arrays[-7:]
    statistics, means = statistics + 2 * group * sizes.rows, means + group * sizes.band
    queries, grads = (
        Tokens(x, n, n) + group * sizes.band for x, n in zip(widened, (depth, width), strict=True)
    )
    (d_queries := d_queries + task * sizes.band * depth).clear(sizes.band * depth)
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
            tiles.times_panels(
                (queries + tile).first,
                key_panels,
                count,
                weights + at,
                depth=kind.depth,
                stride=_STRIDE,
            )
            tiles.times_panels(
                (grads + tile).first,
                value_panels,
                count,
                d_scores + at,
                depth=kind.value_depth,
                stride=_STRIDE,
            )
            for i in loop(tile, least(tile + TILE_ROWS, end)):
                differentiate(i, (i - top) * _STRIDE, first, count)
            tiles.mix(
                d_queries + tile * depth,
                TILE_ROWS,
                d_scores + at,
                (_STRIDE, 1),
                block,
                count,
                kind.hides,
            )
        for key in loop(0, count, TILE_ROWS):
            for sums, factors, tokens in (d_value, weights, grads), (d_key, d_scores, queries):
                tiles.mix(
                    sums + key * tokens.depth,
                    TILE_ROWS,
                    factors + key,
                    (1, _STRIDE),
                    tokens + top,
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
        for band in loop(0, sizes.rows, _BAND):
            top, end = Variable(sizes.rows), Variable(constant(0))
            for i in loop(band, least(band + _BAND, sizes.rows)):
                # A gradient that is not finite spreads behind a mask that does not hide.
                is_finite = (means[i] - means[i] == 0) | kind.hides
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
            (result + (group * sizes.keys + first) * n).copy_from(sums, count * n)
