"""The table of ops. Each module in `rows/` has a list `ROWS`, which `test_table.py` checks."""

import enum
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import popxl

BFLOAT16 = popxl.bfloat16.as_numpy()
FLOAT8S = (popxl.float8_143._native, popxl.float8_152._native)
FLOATS = (np.float32, np.float16, BFLOAT16, np.float64)
INTS = (np.int32, np.uint8, np.int64)
COMPLEX = (np.complex64, np.complex128)
SHAPES = ((2, 3), (5,), (), (2, 1, 3))

_generator = np.random.default_rng(0)


class Case:
    """The arguments of one call. Each array among them, alone or in a list, becomes a Tensor.

    Those arrays are the *operands*, numbered in the order in which they are written.
    """

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs, self.has_gradient = args, kwargs, True
        self.operands = []
        self.call(lambda *args, **kwargs: None, self.operands.append)

    def values_only(self):
        """Leave this case out of the gradient check, as at a point that is not differentiable."""
        self.has_gradient = False
        return self

    def call(self, function, convert):
        """Call `function` with each operand replaced by `convert(operand)`."""

        def replaced(arg):
            if isinstance(arg, list):
                return [replaced(item) for item in arg]
            return convert(arg) if isinstance(arg, np.ndarray) else arg

        args = [replaced(arg) for arg in self.args]
        return function(*args, **{name: replaced(arg) for name, arg in self.kwargs.items()})

    def call_with(self, function, operands):
        """Call `function` with `operands` in place of the case's own."""
        remaining = iter(operands)
        return self.call(function, lambda _: next(remaining))

    def __repr__(self):
        return self.call(lambda *args, **kwargs: f"{args} {kwargs}", lambda a: (a.dtype, a.shape))


class Gradient(enum.Enum):
    NUMERIC = "equals the finite differences of the reference"
    STOPS = "the path ends at the op"
    REFUSED = "autodiff raises when one reaches the op, or because the op writes"


class Alias(enum.Enum):
    WRITES = "the first operand is overwritten with the result"
    VIEW = "the result shares its elements with the operands"


@dataclass
class Row:
    """One op, and what to hold it against.

    Attributes:
        op: The public function.
        reference: Takes the same arguments, with floats widened to 64 bits, and returns the
            result or a tuple or list of them. Only the values and the shapes matter.
        cases: The first one is also used for `saves`, `alias` and the errors.
        dtype: Of the result: a NumPy type, a tuple with one for each result, or a function of the
            case's arguments that returns either. None is the dtype of the first operand.
        gradient: A `Gradient`, or a rule `(g, *args, **kwargs)` that returns the gradient of each
            operand in `wrt`, as a tuple if there are several. `g` is that of the first result.
        wrt: The operands that get a gradient. None is all of them.
        saves: What autodiff saves: operand numbers, "result" for the first result, and "other"
            once for each other tensor.
        alias: How the result shares storage, if it does.
        slack: Multiplies the tolerance, which is a few units in the last place.
        floor: The least tolerance of the values, for an op that may round its operands.
    """

    op: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Sequence[Case]
    dtype: Any = None
    gradient: Gradient | Callable[..., Any] = Gradient.NUMERIC
    wrt: Sequence[int] | None = None
    saves: Sequence[int | str] = ()
    alias: Alias | None = None
    slack: float = 1
    floor: float = 0


def in_place(op, row):
    """Return the row of `op`, the in-place form of the op of `row`."""
    return replace(row, op=op, cases=row.cases[:2], gradient=Gradient.REFUSED, alias=Alias.WRITES)


def sample(shape, dtype=np.float32, low=-3, high=3):
    """Return an array of random values between `low` and `high`, none negative if unsigned."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(_generator.random(shape) < 0.5)
    if kind in "iu":
        low = max(low, 0) if kind == "u" else low
        return np.asarray(_generator.integers(np.ceil(low), high, shape, endpoint=True), dtype)
    values = _generator.uniform(low, high, shape)
    if kind == "c":
        values = values + 1j * _generator.uniform(low, high, shape)
    return np.asarray(values).astype(dtype)


def distinct(shape, dtype=np.float32):
    """Return an array without ties: shuffled whole numbers from 1."""
    return (_generator.permutation(int(np.prod(shape))) + 1).reshape(shape).astype(dtype)


def unary_cases(dtypes, low=-3, high=3, **kwargs):
    """Return a case for each dtype, in shapes that take turns."""
    shapes = itertools.cycle(SHAPES)
    return [Case(sample(next(shapes), dtype, low, high), **kwargs) for dtype in dtypes]


def all_rows():
    """Return the rows of every module in `rows/`."""
    rows = []
    for path in sorted(Path(__file__).with_name("rows").glob("*.py")):
        # The samples of one module do not depend on which others there are.
        _generator.bit_generator.state = np.random.default_rng(0).bit_generator.state
        rows += importlib.import_module(f"tests.ops.rows.{path.stem}").ROWS
    return rows
