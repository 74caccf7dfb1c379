"""Arithmetic on vectors that kernels share. LLVM turns it into any CPU's instructions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from popxl.targets.cpu.native.builder import (
    FLOAT,
    Number,
    Pointer,
    Value,
    Variable,
    alike,
    call,
    constant,
    loop,
    module,
    select,
    shuffle,
)

BFLOAT16, HALF = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz)
# What a kernel reads as float32.
READABLE = FLOAT, HALF, BFLOAT16, *FLOAT8
# The `exp` of anything lower is subnormal in float32, which XLA's threads flush to 0.
UNDERFLOW = -87.4

UNROLLED = 4  # The steps of a product in one turn of its loop.

Tile = list[list[Value]]


def lanes() -> int:
    """Return the float32 elements of a vector."""
    return module().isa.lanes


def zeros() -> Value:
    """Return a vector of them."""
    return constant(0, FLOAT, lanes())


def fma(a: Number, b: Number, c: Number) -> Value:
    """Return `a * b + c`, rounded once."""
    operands = alike(a, b, c)
    return call(f"llvm.fma.v{operands[0].lanes}f32", operands[0], *operands)


def fma_pairs(a: Value, b: Value, c: Value) -> Value:
    """Return `c` plus two products in each lane, where `a` and `b` hold pairs of bfloat16."""
    a, b = a.view(np.int32), b.view(np.int32)
    if module().isa.multiplies_bfloat16:
        return call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * c.lanes}", c, c, a, b)
    high = fma((a & -0x10000).view(FLOAT), (b & -0x10000).view(FLOAT), c)
    return fma((a << 16).view(FLOAT), (b << 16).view(FLOAT), high)


def reduced(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Return the lanes combined into a scalar."""
    while (half := x.lanes // 2) > 0:
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half)))
    return x[0]


def total(x: Value) -> Value:
    """Return the sum of the lanes."""
    return reduced(Value.__add__, x)


def _interleaved(a: Value, b: Value, run: int) -> tuple[Value, Value]:
    """Exchange the odd runs of `a` with the even runs of `b`."""
    even = [i if i // run % 2 == 0 else a.lanes + i - run for i in range(a.lanes)]
    return shuffle(a, b, even), shuffle(a, b, [i + run for i in even])


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Return the columns of a square of vectors."""
    rows, run = list(rows), len(rows) // 2
    while run:
        for i in (i for i in range(len(rows)) if i // run % 2 == 0):
            rows[i], rows[i + run] = _interleaved(rows[i], rows[i + run], run)
        run //= 2
    return rows


def totals(rows: Sequence[Value]) -> Value:
    """Return the sum of each vector of a square, which is much faster than one at a time."""
    while (run := len(rows) // 2) > 0:
        pairs = (_interleaved(rows[i], rows[i + run], run) for i in range(run))
        rows = [a + b for a, b in pairs]
    return rows[0]


def widened(bits: Value, dtype: np.dtype) -> Value:
    """Return as float32 what was loaded from an array of `dtype`."""
    if dtype == BFLOAT16:
        return (bits.to(np.uint32) << 16).view(FLOAT)
    if dtype not in FLOAT8:
        return bits.to(FLOAT)
    # The bits go where a float32 has them, less its bias. A subnormal goes through an integer.
    info, magnitude = ml_dtypes.finfo(dtype), (bits & 0x7F).to(np.int32)
    normal = (magnitude << (23 - info.nmant)) + ((126 + info.minexp) << 23)
    tiny = magnitude.to(FLOAT) * float(info.smallest_subnormal)
    unsigned = select(magnitude < 1 << info.nmant, tiny.view(np.int32), normal)
    signed = unsigned | ((bits & 0x80).to(np.int32) << 24)
    return select(bits == 0x80, math.nan, signed.view(FLOAT))


def narrowed(x: Value, dtype: np.dtype, is_exact: bool = False) -> Value:
    """Return float32 rounded to one of the half types or left alone, as an array of it holds it."""
    if dtype != BFLOAT16:
        return x.to(dtype)
    if not is_exact and x.lanes == 16 and module().isa.multiplies_bfloat16:
        # It takes subnormals as 0, as XLA's arithmetic does.
        return call("llvm.x86.avx512bf16.cvtneps2bf16.512", constant(0, np.uint16, 16), x)
    bits = x.view(np.uint32)
    if not is_exact:
        bits = select(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (bits >> 16).to(np.uint16)


def read(at: Pointer, dtype: np.dtype, count: Value | None = None) -> Value:
    """Return a vector from an array of `dtype`, as float32. See `Pointer.load`."""
    return widened(at.load(lanes(), count), dtype)


def for_each_vector(length: Number, write: Callable[[Value, Any], None]) -> None:
    """Call `write(start, count)` for the vectors of a row. `count` is None for all but its rest."""
    (length,) = alike(length)
    for start in loop(0, whole := length - length % lanes(), lanes()):
        write(start, None)
    for start in loop(whole, length, lanes()):
        write(start, length - start)


def exp(x: Value) -> Value:
    """Return `exp(x)` for `x <= 0`, to within a rounding.

    It is `2**n * exp(r)`, where `n` is the whole number nearest to `x / ln 2`.
    """
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the lowest bits.
    biased = fma(x, math.log2(math.e), shift := 1.5 * 2**23 + 127)
    n, high = biased - shift, 355 / 512  # Multiples of this much of ln 2 are exact.
    r = fma(n, high - math.log(2), fma(n, -high, x))
    terms = [1 / math.factorial(k) for k in reversed(range(8))]
    series = functools.reduce(
        lambda sum_, term: fma(sum_, r, term), terms[1:], alike(r, terms[0])[1]
    )
    return select(x < UNDERFLOW, 0, series * (biased.view(np.int32) << 23).view(FLOAT))


def tanh(x: Value) -> Value:
    """Return `tanh(x)`, to within a few roundings. Near 0 that takes its series."""
    power, square = exp(-2 * select(x < 0, -x, x)), x * x
    far = (1 - power) / (1 + power)
    terms = 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1
    near = functools.reduce(lambda sum_, term: fma(sum_, square, term), terms, zeros())
    return select(square < 1 / 16, x * near, select(x < 0, -far, far))


def tile_products(
    sums: Tile,
    rows: Sequence[Pointer],
    row_step: Number,
    columns: Pointer,
    column_step: Number,
    depth: Value,
    add: Callable[[Value, Value, Value], Value] = fma,
    dtype: np.dtype | None = None,
    unrolled: int = UNROLLED,
    meanwhile: Callable[[], None] = lambda: None,
) -> Tile:
    """Return `sums` plus a product that stays in registers: the heart of every large kernel.

    At each step of `depth`, one number of each of `rows` multiplies the vectors of `columns`,
    which are widened from `dtype` if that is given. `meanwhile` joins each `unrolled` steps.
    """
    held = [[Variable(x) for x in row] for row in sums]

    def steps(first: Value, count: int) -> None:
        tile = [[x.value for x in row] for row in held]
        starts, at = [row + first * row_step for row in rows], columns + first * column_step
        for k in range(count):
            vectors = [
                (at + k * column_step + v * lanes()).load(lanes()) for v in range(len(tile[0]))
            ]
            vectors = [widened(v, dtype) for v in vectors] if dtype else vectors
            for start, row in zip(starts, tile, strict=True):
                factor = start[k * row_step].spread(lanes())
                row[:] = [add(factor, v, x) for v, x in zip(vectors, row, strict=True)]
            keep_order()
        for variables, row in zip(held, tile, strict=True):
            for variable, x in zip(variables, row, strict=True):
                variable.value = x

    for k in loop(0, whole := depth - depth % unrolled, unrolled):
        meanwhile()
        steps(k, unrolled)
    for k in loop(whole, depth) if unrolled > 1 else ():
        steps(k, 1)
    return [[x.value for x in row] for row in held]


def keep_order() -> None:
    """Keep later loads from moving up here, where they would push sums out of the registers."""
    code = module()
    code.at.asm(code.ir.FunctionType(code.ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def pinned(x: Value) -> Value:
    """Return an x86's register, computed by here. LLVM would put off a sum of whole numbers."""
    typed = module().ir.FunctionType(x.llvm.type, [x.llvm.type])
    return x.like(module().at.asm(typed, "", "=v,0", [x.llvm], side_effect=True))
