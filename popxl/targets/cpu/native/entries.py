"""Copying to and from the entries of a table of addresses, as `lowering/addresses.py` has them.

What is copied are *lines* of one length. In an array of XLA's they follow one another. In the table
each has a record and a position in that entry, which is negative if the line is to be skipped.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from popxl.lowering.addresses import CONTENT, ROOM
from popxl.ssa.ir import Step
from popxl.targets.cpu.native import tasks
from popxl.targets.cpu.native.builder import (
    BYTE,
    INDEX,
    Pointer,
    Value,
    greatest,
    least,
    loop,
    when,
)
from popxl.targets.cpu.native.library import Stage, is_a_launch, launch, words
from popxl.targets.cpu.tuning import TUNING


class _Sizes(NamedTuple):
    """In bytes. `kept` is the size of an entry, or 0 if a store replaces all of it."""

    total: Any
    line: Any
    task: Any
    kept: Any = 0


class Located(NamedTuple):
    """A stack of contiguous arrays of one `shape`, as they lie.

    Attributes:
        data: An array that holds them all, or a table of addresses.
        starts: The element at which each starts in that array, or in its entry.
        records: With a table, the record of each one's entry.
    """

    data: Array
    shape: tuple[int, ...]
    starts: Any
    records: Any
    is_by_address: bool


def origin(data: Pointer, record: Value | None = None) -> Pointer:
    """Return where an operand's bytes start, or with `record` those of that entry of a table."""
    return data.of(BYTE) if record is None else (data.of(INDEX) + (2 * record + CONTENT)).pointer()


def load(
    table: Array, records: Any, positions: Any, like: jax.ShapeDtypeStruct, *awaited: Array
) -> Array:
    """Return the lines as an array like `like`. Positions count its elements."""
    if not like.size:
        return jnp.zeros(like.shape, like.dtype)
    lines, stage, sizes = _planned(records, positions, like, is_store=False, is_shared=True)
    return launch([stage], sizes, [table, lines], [like], awaited=awaited, is_typed=False)[0]


def store(table: Array, records: Any, positions: Any, data: Array, entry: int) -> Array:
    """Return the table once `data` is in those lines. If they overlap, the last wins.

    Args:
        table, records, positions, data: As for `load`.
        entry: The elements of an entry, or 0 if each line is a whole one.
    """
    if not data.size:
        return table
    lines, stage, sizes = _planned(records, positions, data, is_store=True, is_shared=not entry)
    sizes, like = (
        sizes._replace(kept=entry * data.dtype.itemsize),
        jax.ShapeDtypeStruct(table.shape, table.dtype),
    )
    return launch(
        [Stage(_claim, 1), stage], sizes, [table, lines, data], [like], {0: 0}, is_typed=False
    )[0]


def is_a_store(step: Step) -> bool:
    """Whether `step` is what `store` gives."""
    return is_a_launch(step.op, step.attrs, _copy_lines) and bool(
        step.attrs["input_output_aliases"]
    )


def after(table: Array, *arrays: Array) -> Array:
    """Return the table once `arrays` are computed. A barrier would not hold XLA's threads back."""
    like = jax.ShapeDtypeStruct(table.shape, table.dtype)
    return launch([Stage(_wait, 0)], _Sizes(0, 0, 0), [table], [like], {0: 0}, awaited=arrays)[0]


def _planned(
    records: Any, positions: Any, like: Any, is_store: bool, is_shared: bool
) -> tuple[Any, Stage, _Sizes]:
    lines = words(records, positions * like.dtype.itemsize)
    total = math.prod(like.shape) * like.dtype.itemsize
    task = tasks.part(total, tasks.wanted(total, TUNING.task_bytes) if is_shared else 1, 64)
    stage = Stage(functools.partial(_copy_lines, is_store=is_store), -(-total // task))
    return lines, stage, _Sizes(total, total // (len(lines) // 2), task)


def _copy_lines(task: Value, sizes: _Sizes, *arrays: Pointer, is_store: bool) -> None:
    table, lines, data = (
        x.of(dtype) for x, dtype in zip(arrays, (INDEX, INDEX, BYTE), strict=False)
    )
    first = task * sizes.task
    end = least(first + sizes.task, sizes.total)
    for line in loop(first // sizes.line, (end - 1) // sizes.line + 1):
        record, position, top = lines[2 * line], lines[2 * line + 1], line * sizes.line
        start = greatest(first, top)
        length = least(end, top + sizes.line) - start
        with when(position >= 0):
            inside, outside = origin(table, record) + (position + start - top), data + start
            target, source = (inside, outside) if is_store else (outside, inside)
            target.copy_from(source, length)


def _claim(task: Value, sizes: _Sizes, *arrays: Pointer) -> None:
    """Move each entry that is to be written to its room, unless it is there."""
    table, lines = (x.of(INDEX) for x in arrays[:2])
    for line in loop(0, sizes.total // sizes.line):
        record = table + 2 * lines[2 * line]
        with when((lines[2 * line + 1] >= 0) & (record[CONTENT] != record[ROOM])):
            (record + ROOM).pointer().copy_from((record + CONTENT).pointer(), sizes.kept)
            record[CONTENT] = record[ROOM]


def _wait(task: Value, sizes: _Sizes, *arrays: Pointer) -> None:
    """It has no tasks."""
