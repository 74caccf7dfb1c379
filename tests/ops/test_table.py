"""Holds each op against its row of the table. All the cases of a row share one Session."""

import inspect
import re
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartError
from tests.ops.table import Alias, Gradient, all_rows
from tests.programs import run

ROWS = all_rows()

# The functions that a row cannot describe, and the tests that cover them.
TESTED_ELSEWHERE = {
    "ops/test_call.py": ["call", "call_with_info"],
    "ops/test_repeat.py": ["repeat", "repeat_with_info"],
    "ops/test_repeat_while.py": ["repeat_while"],
    "ops/test_scan.py": ["scan"],
    "ops/test_conditional.py": ["conditional", "conditional_with_info"],
    "ops/test_random.py": ["split_random_seed"],
    "ops/test_building.py": ["remote_code_load"],
    "random_programs/builder.py": [
        "host_load",
        "host_store",
        "remote_load",
        "remote_load_",
        "remote_store",
    ],
    "ops/test_collectives.py": [
        name for name, f in vars(ops.collectives).items() if inspect.isfunction(f)
    ],
}


def for_rows(where=lambda row: True):
    return pytest.mark.parametrize("row", [*filter(where, ROWS)], ids=lambda row: row.op.__name__)


def takes_tensors(row):
    return bool(row.cases[0].operands)


def is_differentiable(row):
    return row.gradient not in (Gradient.STOPS, Gradient.REFUSED)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def popxl_dtype(array):
    return popxl.dtype.as_dtype(array.dtype)


def widened(array):
    dtype = popxl_dtype(array)
    if dtype.is_complex or dtype.is_floating_point:
        return array.view(dtype._native).astype(np.complex128 if dtype.is_complex else np.float64)
    return array


def expected_results(row, case, operands=None):
    operands = [widened(a) for a in case.operands] if operands is None else operands
    with np.errstate(all="ignore"):
        return [np.asarray(y) for y in as_list(case.call_with(row.reference, operands))]


def expected_dtypes(row, case, count):
    declared = (
        case.call_with(row.dtype, case.operands) if inspect.isfunction(row.dtype) else row.dtype
    )
    declared = declared if isinstance(declared, tuple) else (declared,) * count
    return [popxl.dtype.as_dtype(case.operands[0].dtype if d is None else d) for d in declared]


def assert_close(actual, expected, dtype, slack, label, floor=0.0):
    """Compare to within rounding, relative to the element or else to the largest of them."""
    assert (actual.shape, popxl_dtype(actual)) == (expected.shape, dtype), label
    if not (dtype.is_floating_point or dtype.is_complex):
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), label)
        return
    with np.errstate(all="ignore"):
        actual, expected = widened(actual), widened(expected.astype(dtype._native))
    units = {1: 0, 2: 2}.get(dtype._native.itemsize, 16)
    tolerance = max(slack * units * float(ml_dtypes.finfo(dtype._native).eps), floor)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * largest / 2, err_msg=label)


def run_together(jobs):
    """Run each `(build, arrays)` in one Session, and return the list of results of each."""
    counts = []

    def build_all(*tensors):
        remaining, results = iter(tensors), []
        for build, arrays in jobs:
            built = as_list(build(*(next(remaining) for _ in arrays)))
            counts.append(len(built))
            results += built
        return results

    arrays = [a.view(popxl_dtype(a).as_numpy()) for _, arrays in jobs for a in arrays]
    outputs = iter(run(build_all, *arrays))
    return [[next(outputs) for _ in range(count)] for count in counts]


def graph_of(ir, row, case):
    with ir.create_empty_graph() as graph:
        inputs = [popxl.graph_input(a.shape, popxl_dtype(a)) for a in case.operands]
        for result in as_list(case.call_with(row.op, inputs)):
            popxl.graph_output(result)
    return graph


def operands_with_gradient(row, case):
    return [i for i in range(len(case.operands)) if row.wrt is None or i in row.wrt]


def has_gradient(row, case):
    dtypes = [popxl_dtype(case.operands[i]) for i in operands_with_gradient(row, case)]
    return case.has_gradient and all(d.is_floating_point and not d._is_float8 for d in dtypes)


def differentiate(graph, row, case):
    required = [graph.inputs[i] for i in operands_with_gradient(row, case)]
    return popxl.transforms.autodiff(graph, graph.outputs[:1], required)


def finite_differences(row, case, g, operand, step=1e-6):
    operands = [widened(a) for a in case.operands]
    x = operands[operand]
    gradient = np.zeros(x.shape)
    for position in np.ndindex(x.shape):
        centre, sides = x[position], []
        for shift in (step, -step):
            x[position] = centre + shift
            sides.append(expected_results(row, case, operands)[0].copy())
        x[position] = centre
        gradient[position] = np.sum(g * (sides[0] - sides[1])) / (2 * step)
    return gradient


@for_rows()
def test_values_shapes_and_dtypes(row):
    def job(case):
        return lambda *tensors: case.call_with(row.op, tensors), case.operands

    # A Session also holds the shape rule of each op against the result that it traces.
    for case, actual in zip(row.cases, run_together([*map(job, row.cases)]), strict=True):
        expected = expected_results(row, case)
        dtypes = expected_dtypes(row, case, len(expected))
        for result, wanted, dtype in zip(actual, expected, dtypes, strict=True):
            assert_close(result, wanted, dtype, row.slack, repr(case), row.floor)


@for_rows(is_differentiable)
def test_gradients(row):
    def job(case):
        def build(g, *tensors):
            graph = graph_of(popxl.gir(), row, case)
            info = differentiate(graph, row, case)
            site = ops.call_with_info(graph, *tensors)
            return ops.call(info.graph, g, inputs_dict=info.inputs_dict(site))

        results = expected_results(row, case)
        g = np.asarray(np.random.default_rng(1).uniform(1, 3, results[0].shape))
        dtype = expected_dtypes(row, case, len(results))[0]
        return build, [g.astype(dtype._native), *case.operands]

    cases = [case for case in row.cases if has_gradient(row, case)]
    jobs = [*map(job, cases)]
    assert jobs
    for case, (_, (g, *_)), actual in zip(cases, jobs, run_together(jobs), strict=True):
        wrt, g = operands_with_gradient(row, case), widened(g)
        if row.gradient is Gradient.NUMERIC:
            expected = [finite_differences(row, case, g, i) for i in wrt]
        else:
            rule = case.call(lambda *args, g=g, **kwargs: row.gradient(g, *args, **kwargs), widened)
            expected = as_list(rule)
        for i, result, wanted in zip(wrt, actual, expected, strict=True):
            dtype, label = popxl_dtype(case.operands[i]), f"operand {i} of {case}"
            assert_close(result, np.asarray(wanted), dtype, 4 * row.slack, label, floor=1e-6)


@for_rows(is_differentiable)
def test_autodiff_saves(row):
    graph = graph_of(popxl.Ir(), row, row.cases[0])
    labels = {graph.outputs[0]: "result"} | {t: i for i, t in enumerate(graph.inputs)}
    saved = differentiate(graph, row, row.cases[0]).inputs[1:]
    assert Counter(labels.get(t, "other") for t in saved) == Counter(row.saves)


@for_rows(lambda row: takes_tensors(row) and not is_differentiable(row))
def test_gradient_stops_or_is_refused(row):
    """Another path reaches the operand, so only a refusal makes autodiff fail."""
    graph = graph_of(popxl.Ir(), row, row.cases[0])
    with graph:
        popxl.graph_output(ops.identity(graph.inputs[0]))
    if row.gradient is Gradient.REFUSED:
        with pytest.raises(PopartError):
            popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    else:
        with pytest.raises(PopartError):
            popxl.transforms.autodiff(graph, graph.outputs[:1], graph.inputs[:1])
        popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])


@for_rows(lambda row: row.alias is Alias.WRITES)
def test_writer_overwrites_its_first_operand(row):
    case = row.cases[0]

    def build(t, *others):
        result = case.call_with(row.op, [t, *others])
        assert result is not t
        written = ops.identity(t)
        ops.var_updates.accumulator_zero_(t)
        return written, result

    written, result = run(build, *case.operands)
    assert_close(written, expected_results(row, case)[0], popxl_dtype(written), row.slack, "")
    assert not result.any()


@for_rows(lambda row: row.alias is Alias.VIEW)
def test_write_to_a_view_reaches_the_elements_that_it_shows(row):
    def job(case):
        sizes = np.cumsum([a.size for a in case.operands])
        flat = np.split(np.arange(sizes[-1], dtype=np.int32), sizes[:-1])
        numbered = [part.reshape(a.shape) for part, a in zip(flat, case.operands, strict=True)]

        def build(*tensors):
            view = case.call_with(row.op, tensors)
            ops.add_(view, view * 1000)
            return tensors

        return build, numbered

    jobs = [*map(job, row.cases)]
    for case, (_, numbered), actual in zip(row.cases, jobs, run_together(jobs), strict=True):
        shown = expected_results(row, case, numbered)[0]
        for before, after in zip(numbered, actual, strict=True):
            np.testing.assert_array_equal(after, np.where(np.isin(before, shown), 1001, 1) * before)


@for_rows(takes_tensors)
def test_first_operand_must_be_a_tensor_of_the_current_graph(row):
    case, ir = row.cases[0], popxl.Ir()
    foreign = graph_of(ir, row, case).inputs[0]
    with ir.create_empty_graph():
        others = [popxl.graph_input(a.shape, popxl_dtype(a)) for a in case.operands[1:]]
        with pytest.raises(ValueError, match="not in the current graph"):
            case.call_with(row.op, [foreign, *others])
        with pytest.raises(TypeError, match="must be a Tensor"):
            case.call_with(row.op, [case.operands[0], *others])


@for_rows(takes_tensors)
def test_no_operand_may_be_something_else_than_a_tensor(row):
    case = row.cases[0]
    with graph_of(popxl.Ir(), row, case) as graph:
        for i in range(len(case.operands)):
            with pytest.raises(TypeError):
                case.call_with(row.op, [*graph.inputs[:i], "x", *graph.inputs[i + 1 :]])


def test_every_public_op_has_a_row():
    covered = {row.op.__name__ for row in ROWS}.union(*TESTED_ELSEWHERE.values())
    public = [getattr(module, name) for module in (ops, ops.var_updates) for name in module.__all__]
    assert {f.__name__ for f in public if inspect.isfunction(f)} - covered == set()


@pytest.mark.parametrize("path", TESTED_ELSEWHERE)
def test_ops_without_a_row_are_used_by_their_own_tests(path):
    words = re.findall(r"\w+", (Path(__file__).parents[1] / path).read_text())
    assert set(TESTED_ELSEWHERE[path]) - set(words) == set()
