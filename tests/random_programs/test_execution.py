"""Random programs compute what the naive interpreter does, under every placement."""

import contextlib

import numpy as np
import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

import popxl
from popxl.errors import PopartRuntimeError
from tests.lowering.helpers import step_names
from tests.programs import PLACEMENTS
from tests.random_programs.builder import Built
from tests.random_programs.generator import generate
from tests.random_programs.interpreter import REDUCTIONS, Fault, Inexact, Interpreter
from tests.random_programs.settings import examples


def interpret(interpreter):
    """Return, for each run, its fault or its outputs and variables, while numbers are exact."""
    outcomes = []
    with contextlib.suppress(Inexact):
        for inputs in interpreter.program.runs:
            try:
                outcomes.append((interpreter.run(inputs), interpreter.download()))
            except Fault as fault:
                outcomes.append(fault)
                interpreter.upload()
    return outcomes


def check(program, outcomes, placement):
    built = Built(program)
    with popxl.Session(built.ir, "cpu", placement=placement) as session:
        for arrays, outcome in zip(program.runs, outcomes, strict=False):
            inputs = {
                stream: array.reshape(session._full_input_shape(stream.shape))
                for stream, array in zip(built.inputs, arrays, strict=True)
                if stream in session.expected_inputs()
            }
            if isinstance(outcome, Fault):
                check_fault(session, inputs, outcome)
            else:
                check_run(session, inputs, built, program, *outcome)


def check_fault(session, inputs, fault):
    with pytest.raises(PopartRuntimeError) as raised:
        session.run(inputs)
    # Another op may be blamed if it is bound to fail, or fails later on a lower replica.
    if 0 in fault.replicas and "Nothing has run" not in str(raised.value):
        assert str(raised.value).startswith(f"`{fault.op}")
    session.weights_from_host()


def check_run(session, inputs, built, program, stored, variables):
    untouched = -(2**22)
    outputs = {s: np.full_like(x, untouched) for s, x in session.create_host_outputs().items()}
    session.run_with_outputs(inputs, outputs)
    for stream, by_replica in zip(built.outputs, stored, strict=True):
        expected = np.full((program.transfers, program.replicas, *stream.shape), untouched)
        for replica, rows in enumerate(by_replica):
            expected[: len(rows), replica] = np.reshape(rows, (-1, *stream.shape))
        np.testing.assert_array_equal(outputs[stream].reshape(expected.shape), expected)
    for weight, expected in zip(built.weights, variables, strict=True):
        actual = session.get_tensor_data(weight)
        np.testing.assert_array_equal(actual.reshape(expected.shape), expected)


def device_counts(replicas):
    return [count for count in range(1, replicas + 1) if replicas % count == 0]


@pytest.mark.parametrize("placement", PLACEMENTS)
@examples(5)
@given(size=st.integers(4, 8), seed=st.integers(0, 2**32))
def test_a_session_agrees_with_the_interpreter(placement, size, seed):
    program = generate(seed, size)
    counts = device_counts(program.replicas)
    counts = {"folded": counts[:1], "mixed": counts[1:-1], "spread": counts[-1:]}[placement]
    outcomes = interpret(Interpreter(program))
    assume(counts and outcomes)
    note(repr(program))
    check(program, outcomes, counts[seed % len(counts)])


@pytest.mark.long
@examples(6)
@given(seed=st.integers(0, 2**32))
def test_sums_that_are_moved_up_keep_their_values(seed):
    program = generate(seed, 4, only_sums=True)
    outcomes = interpret(Interpreter(program))
    assume(program.replicas > 1 and outcomes)
    note(repr(program))
    counts = device_counts(program.replicas)[:-1]
    check(program, outcomes, counts[seed % len(counts)])


@pytest.mark.long
def test_the_programs_execute_every_feature():
    seen, faults, runs = set(), set(), 0
    for seed in range(120):
        interpreter = Interpreter(generate(seed, 6))
        outcomes = interpret(interpreter)
        seen |= interpreter.seen
        faults |= {outcome.op for outcome in outcomes if isinstance(outcome, Fault)}
        runs += sum(not isinstance(outcome, Fault) for outcome in outcomes)

    listing = """
        slice_ concat_ reshape_ transpose_ add_ relu_ accumulate_ copy_var_update_ matmul
        call repeat repeat_while conditional host_load host_store remote_load remote_load_
        remote_store all_reduce all_reduce_ reduce_scatter gather_concat gather_new_axis
        gather_shards sharded_slice replicated_slice
    """
    ops = listing.split()
    features = {*ops, *(f"{op} on some replicas" for op in ops), *REDUCTIONS}
    features |= {"by reference", "carried by reference", "kept by reference"}
    features |= {"repeat 0 times", "repeat 3 times", "write that works out of place"}
    features |= {"all iterate", "some have finished", "some write by reference"}
    assert features - seen == set()
    assert faults >= {"host_load", "remote_load", "remote_store", "replicated_"}
    assert runs > 0.7 * 3 * 120


def test_many_programs_have_a_sum_merged_into_a_matmul():
    irs = [Built(generate(seed, 4, only_sums=True)).ir for seed in range(20)]
    assert sum("sum_of_results" in step_names(ir) for ir in irs) >= 10
