"""Writers, views, and by-reference inputs of calls and loops."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl.ops import var_updates
from tests.lowering.helpers import graph_of, here
from tests.programs import run, store


def ints(data):
    return np.array(data, np.int32)


def lists(arrays):
    return [array.tolist() for array in arrays]


def floats(*data):
    return popxl.constant(np.array(data, np.float32))


@pytest.mark.long
def test_every_writer_returns_a_new_handle_to_its_targets_storage():
    def load_over(t):
        buffer = popxl.remote_buffer(t.shape, t.dtype)
        ops.remote_store(buffer, 0, floats(7, 8))
        return ops.remote_load_(buffer, 0, t)

    writers = [
        ops.relu_,
        ops.gelu_,
        ops.geluerf_,
        ops.swish_,
        ops.exp_,
        load_over,
        var_updates.accumulator_zero_,
        lambda t: ops.add_(t, floats(1, 1)),
        lambda t: ops.scaled_add_(t, floats(1, 1), 2.0, 3.0),
        lambda t: ops.increment_mod_(t, 1, 3),
        lambda t: ops.dynamic_update_(t, popxl.constant([1]), floats(9), [0], [1], True),
        lambda t: ops.collectives.replicated_all_reduce_(t, "square_add"),
        lambda t: var_updates.copy_var_update_(t, floats(5, 6)),
        lambda t: var_updates.accumulate_(t, floats(1, 1)),
        lambda t: var_updates.accumulator_scale_(t, 2.0),
        lambda t: var_updates.adam_var_update(t, floats(1, 1), *[popxl.constant(1.0)] * 2, 0.5),
    ]

    def build(x):
        rows = []
        for writer in writers:
            target = ops.identity(x)
            result = writer(target)
            assert result != target
            rows += [ops.identity(result), ops.identity(target)]
            ops.add_(result, floats(100, 100))
            rows.append(target)
        return ops.concat(rows).reshape((-1, 3, 2))

    start = np.array([-1, 2], np.float32)
    for result, target, later in run(build, start):
        assert (result != start).any()
        assert_array_equal(target, result)
        assert_array_equal(later, result + 100)


def test_views_see_a_later_write_and_copies_do_not():
    def build(x):
        views = [x.reshape_((4,)), x.flatten_(), x.transpose_(), x.T_, x.detach_()]
        views += [ops.slice_(x, 0, 2), ops.concat_([x])]
        copies = [x.reshape((4,)), x.flatten(), x.transpose(), x.T, x.detach(), x[:], x[0]]
        copies += [ops.slice(x, 0, 2), ops.squeeze(x), ops.split(x, 1)[0], ops.identity(x)]
        x += 1
        return [ops.concat([t.flatten() for t in ts]) for ts in (views, copies)]

    views, copies = run(build, np.zeros((2, 2), np.int32))
    assert set(views) == {1}
    assert set(copies) == {0}


@pytest.mark.long
def test_a_write_reaches_the_root_through_views_of_views():
    def build(x):
        ops.add_(ops.slice_(x.transpose_().flatten_(), 0, 2), popxl.constant(10))
        ops.add_(ops.slice_(x.flatten_(), 3, 0, -2), popxl.constant([100, 200]))
        return x

    assert run(build, ints([[1, 2], [3, 4]])).tolist() == [[11, 202], [13, 104]]


def test_a_write_to_a_concatenation_reaches_every_operand():
    def build(a, b):
        swapped = [ops.slice_(a, 1, 2), b, ops.slice_(a, 0, 1)]
        ops.add_(ops.concat_(swapped), popxl.constant([10, 20, 30]))
        return a, b

    assert lists(run(build, ints([1, 2]), ints([3]))) == [[31, 12], [23]]


@pytest.mark.parametrize(("start", "expected"), [(0, [11, 22]), (1, [21, 12]), (2, [11, 22])])
def test_a_part_of_a_view_that_repeats_elements_can_be_written(start, expected):
    def build(x):
        ops.add_(ops.slice_(ops.concat_([x, x]), start, start + 2), popxl.constant([10, 20]))
        return x

    assert run(build, ints([1, 2])).tolist() == expected


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_write_through_a_reshaped_view_can_be_computed_from_what_it_overwrites(replicas):
    def build(a, identity):
        p = a @ identity
        flat = p.flatten_()
        var_updates.copy_var_update_(ops.slice_(flat, 2, 6), p[:2].flatten() * 2 + 1)
        return flat

    a, identity = np.arange(6, dtype=np.float32).reshape(3, 2), np.eye(2, dtype=np.float32)
    arrays = [np.squeeze([array] * replicas) for array in (a, identity)]
    result = run(build, *arrays, replicas=replicas, placement="folded")
    assert result.reshape(replicas, 6).tolist() == [[0, 1, 1, 3, 5, 7]] * replicas


def test_elementwise_writers_work_out_of_place_on_constants_and_repeated_elements():
    def build(x):
        one, c = popxl.constant(1), popxl.constant([5, 6])
        targets = [c, c.flatten_(), ops.concat_([x, x]), ops.concat_([x, c])]
        results = [ops.add_(target, one) for target in targets]
        ops.add_(ops.slice_(targets[-1], 0, 1), popxl.constant(10))
        return [*results, c, x]

    assert lists(run(build, ints([1]))) == [[6, 7], [6, 7], [2, 2], [2, 6, 7], [5, 6], [11]]


def bump(a: popxl.TensorByRef):
    a += 10
    return a


def bump_a_copy(a):
    a += 10
    return a


@pytest.mark.parametrize("through_a_call", [False, True])
def test_other_writes_to_a_constant_are_refused(through_a_call):
    ir = popxl.Ir()
    with ir.main_graph:
        c = popxl.constant(1.0, name="fixed")
        line = here(1)
        ops.call(graph_of(bump, c), c) if through_a_call else var_updates.accumulate_(c, c)
    with pytest.raises(PopartError, match=f"{line}: 'fixed'.* cannot be written"):
        popxl.Session(ir)


def test_an_augmented_assignment_updates_a_variable_and_it_lasts_from_run_to_run():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        viewed, assigned = popxl.variable([1, 2]), popxl.variable([1, 2])
        view, name = ops.slice_(viewed, 1, 2), assigned
        view += 10
        name -= 10
    with popxl.Session(ir) as session:
        session.run()
        session.run()
    assert lists(session.get_tensors_data([viewed, assigned]).values()) == [[1, 22], [-19, -18]]


@pytest.mark.parametrize(("callee", "parent"), [(bump, 12), (bump_a_copy, 2)])
def test_outputs_never_alias_the_parents_tensor(callee, parent):
    def build(p):
        (output,) = ops.call(graph_of(callee, p), p)
        p += 1
        return output, p

    assert lists(run(build, ints(1))) == [11, parent]


def test_by_value_inputs_and_repeated_outputs_are_separate_copies():
    def callee(a, b):
        a += 10
        return a, a, b

    def build(p):
        first, second, b = ops.call(graph_of(callee, p, p), p, p)
        first += 100
        return first, second, b, ops.call(graph_of(bump_a_copy, p), popxl.constant(5))[0]

    assert lists(run(build, ints(1))) == [111, 11, 1, 15]


def test_a_write_passes_nested_calls_only_if_every_level_is_by_reference():
    def by_ref(a: popxl.TensorByRef):
        ops.repeat(graph_of(bump, a), 2, a)

    def by_value(a):
        ops.call(graph_of(bump, a), a)

    def build(p, q):
        ops.call(graph_of(by_ref, p), p)
        ops.call(graph_of(by_value, q), q)
        return p, q

    assert lists(run(build, ints(1), ints(1))) == [21, 1]


def test_an_input_can_be_by_reference_at_one_site_only():
    def build(p, q):
        graph = graph_of(bump_a_copy, p)
        ops.call_with_info(graph, p).set_parent_input_modified(p)
        ops.call(graph, q)
        return p, q

    assert lists(run(build, ints(1), ints(1))) == [11, 1]


def test_the_later_of_two_overlapping_write_backs_wins():
    def callee(a: popxl.TensorByRef, b: popxl.TensorByRef):
        a += 10

    def build(x):
        a, b = ops.slice_(x, 0, 2), ops.slice_(x, 1, 3)
        ops.call(graph_of(callee, a, b), a, b)
        return x

    assert run(build, ints([1, 2, 3])).tolist() == [11, 2, 3]


def test_ops_added_to_a_callee_later_run_at_earlier_sites():
    def build(p):
        graph = graph_of(bump, p)
        ops.call(graph, p)
        with graph:
            ops.add_(graph.inputs[0], popxl.constant(100))
        return p

    assert run(build, ints(1)).tolist() == 111


def count_by_value(c, s):
    s += 1
    return c + s


def count_by_ref(c, s: popxl.TensorByRef):
    s += 1
    return c + s


def carry_a_sum(c: popxl.TensorByRef, s):
    return c + 1


def carry_a_write(c: popxl.TensorByRef, s):
    c += 1
    return c


@pytest.mark.parametrize(
    ("body", "count", "expected"),
    [
        (count_by_value, 3, [3, 0, 0]),
        (count_by_ref, 3, [6, 0, 3]),
        (carry_a_sum, 3, [3, 2, 0]),
        (carry_a_sum, 1, [1, 0, 0]),
        (carry_a_write, 3, [3, 3, 0]),
        (carry_a_write, 0, [0, 0, 0]),
        (count_by_ref, 0, [0, 0, 0]),
    ],
)
def test_what_a_loop_leaves_in_each_kind_of_input(body, count, expected):
    def build(c, s):
        return *ops.repeat(graph_of(body, c, s), count, c, s), c, s

    assert lists(run(build, ints(0), ints(0))) == expected


def test_carried_values_move_at_once():
    def build(a, b):
        return ops.repeat(graph_of(lambda a, b: (b, a), a, b), 3, a, b)

    assert lists(run(build, ints(1), ints(2))) == [2, 1]


def test_an_updater_adds_one_to_its_time_step():
    ir = popxl.Ir()
    with ir.main_graph:
        step = popxl.variable(0.0)
        store(var_updates.adam_updater(floats(1), floats(1), time_step=step, beta1=0.9, beta2=0.9))
    with popxl.Session(ir) as session:
        session.run()
        session.run()
    assert session.get_tensor_data(step) == 2
