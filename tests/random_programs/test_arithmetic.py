"""Random arithmetic keeps the promises of docs/values.md, and the checks notice if it does not."""

import itertools
import os

import numpy as np
import pytest

from tests.random_programs.arithmetic import bounds
from tests.random_programs.arithmetic.campaign import Worker
from tests.random_programs.arithmetic.checking import Verdict, check
from tests.random_programs.arithmetic.generator import every_formula, generate
from tests.random_programs.arithmetic.operations import OPERATIONS
from tests.random_programs.arithmetic.program import Output, Program, Statement, walk
from tests.random_programs.arithmetic.shrinking import report
from tests.values.helpers import long


def assert_passes(seed, program):
    if check(program).failure:
        pytest.fail(report(seed, program, check), pytrace=False)


@pytest.mark.parametrize("seed", [*range(3), *map(long, range(3, 20))])
def test_a_session_gives_what_the_ops_give_one_at_a_time(seed):
    assert_passes(seed, generate(seed))


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_every_formula_is_right_for_extreme_values(dtype):
    assert_passes(0, every_formula(0, dtype, (20, 210)))


def test_the_programs_use_every_op_dtype_and_placement():
    programs = [generate(seed) for seed in range(320)]
    statements = [statement for program in programs for statement in walk(program.statements)]
    assert {s.op for s in statements} >= {*OPERATIONS, "call", "repeat", "gradient", "variable"}
    assert {s.dtype for s in statements} >= {*bounds.FLOATS, "int8", "uint8", "int16", "bool"}
    assert {(p.replicas, p.devices) for p in programs} >= {(1, 1), (4, 1), (4, 2), (4, 4)}
    sizes = [np.prod(s.shape) for s in statements]
    assert min(sizes) == 1 and max(sizes) > 90_000


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum", "greater", "equal"])
def test_the_bounds_of_a_result_hold_whatever_the_operands_are_within_theirs(name):
    numbers = np.array([-np.inf, -3, -0.5, -0.0, 0.0, 0.5, 3, np.inf])
    low, x, high = numbers[np.transpose([*itertools.combinations_with_replacement(range(8), 3)])]
    columns = bounds.Bounds(low, high, np.isnan(low))
    rows = columns.map(lambda array: array[:, None])
    function = getattr(np, {"sub": "subtract", "mul": "multiply", "div": "divide"}.get(name, name))
    with np.errstate(all="ignore"):
        assert bounds.contains(getattr(bounds, name)(rows, columns), function(x[:, None], x)).all()


def test_a_division_that_is_off_by_one_bit_is_caught_and_its_program_made_short(monkeypatch):
    def statement(name, op, *operands, **attrs):
        return Statement(name, (500,), "float32", op, operands, attrs)

    statements = (
        statement("x", "input", kind="normal", extremes=0, seed=0),
        statement("y", "abs", "x"),
        statement("c", "constant", value=41),
        statement("quotient", "div", "y", "c"),
        statement("z", "relu", "quotient"),
    )
    program = Program(2, 1, statements, (Output("y"), Output("z")))
    assert not check(program).failure
    by_reciprocal = OPERATIONS["div"]._replace(build=lambda x, y: x * (1 / y))
    monkeypatch.setitem(OPERATIONS, "div", by_reciprocal)
    text = report(7, program, check)
    assert text.startswith("Seed 7: wrong value")
    assert "1 replica" in text and "div(" in text and "relu" not in text and "abs" not in text


@pytest.mark.long
def test_a_crash_is_a_verdict_and_the_next_program_gets_a_new_process():
    # In place of a check, the process ends with the exit code that it is given.
    worker = Worker(os._exit)
    assert worker.check(3) == Verdict("crash", "The exit code was 3.")
    assert worker.check(4) == Verdict("crash", "The exit code was 4.")
