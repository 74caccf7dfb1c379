"""Random arithmetic keeps the promises of docs/values.md, and the checks notice if it does not."""

import itertools
import os

import numpy as np
import pytest

from tests.random_programs.arithmetic import bounds
from tests.random_programs.arithmetic.campaign import Worker
from tests.random_programs.arithmetic.checking import Verdict, check, check_with_low_thresholds
from tests.random_programs.arithmetic.faults import FAULTS
from tests.random_programs.arithmetic.generator import every_formula, generate, one_step
from tests.random_programs.arithmetic.operations import OPERATIONS
from tests.random_programs.arithmetic.program import Output, Program, Statement, walk
from tests.random_programs.arithmetic.shrinking import report
from tests.values.helpers import long


def assert_passes(seed, program, check=check):
    if check(program).failure:
        pytest.fail(report(seed, program, check), pytrace=False)


@pytest.mark.parametrize("seed", [*range(2), *map(long, range(2, 20))])
def test_a_session_gives_what_the_ops_give_one_at_a_time(seed):
    assert_passes(seed, generate(seed))


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 8))])
@pytest.mark.parametrize("family", ["attention", "convolutions", "conditionals", "updates", "sums"])
def test_one_step_gives_what_its_ops_give(family, seed):
    assert_passes(seed, one_step(seed, family))


@pytest.mark.long
@pytest.mark.on_a_cpu
@pytest.mark.parametrize("seed", range(8, 14))
@pytest.mark.parametrize("family", ["attention", "convolutions"])
def test_the_kernels_for_large_arrays_give_the_same(family, seed):
    assert_passes(seed, one_step(seed, family), check_with_low_thresholds)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    def suits(program):
        statements = list(walk(program.statements))
        is_small = all(np.prod(s.shape) <= 5000 for s in statements)
        return is_small and any(s.op == fault.op for s in statements)

    programs = filter(suits, (one_step(seed, fault.family) for seed in range(500)))
    with monkeypatch.context() as patch:
        fault.plant(patch)
        program = next(p for p in programs if check(p).failure == "wrong value")
    assert not check(program).failure


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_every_formula_is_right_for_extreme_values(dtype):
    assert_passes(0, every_formula(0, dtype, (20, 210)))


def test_the_programs_use_every_op_dtype_and_placement():
    programs = [generate(seed) for seed in range(320)]
    statements = [statement for program in programs for statement in walk(program.statements)]
    assert {s.op for s in statements} >= {
        *OPERATIONS,
        "call",
        "repeat",
        "gradient",
        "conditional",
        "variable",
    }
    assert {s.dtype for s in statements} >= {
        *bounds.ALL_FLOATS,
        "int8",
        "uint8",
        "int16",
        "int64",
        "bool",
    }
    assert {(p.replicas, p.devices) for p in programs} >= {(1, 1), (4, 1), (4, 2), (4, 4)}
    sizes = [np.prod(s.shape) for s in statements]
    assert min(sizes) == 1 and max(sizes) > 90_000


def test_attention_comes_in_the_sizes_that_a_cpu_has_kernels_for():
    kinds = set()
    for seed in range(150):
        statements = {s.name: s for s in walk(one_step(seed, "attention").statements)}
        (step,) = (s for s in statements.values() if s.op.endswith("attention"))
        if key := statements.get(step.operands[1]):
            heads, queries, keys = *step.shape[-3:-1], key.shape[-2]
            is_fused = queries >= 128 and keys >= 512 and heads * queries * keys >= 2**20
            is_cached = queries == 1 and keys >= 256
            kinds.add((step.op, "fused" if is_fused else "cached" if is_cached else "small"))
    assert kinds == {
        *itertools.product(["attention", "written_attention"], ["small", "fused"]),
        ("attention", "cached"),
    }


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
