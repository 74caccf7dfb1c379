"""Loads that are moved ahead, run on a CPU and held against a buffer in NumPy."""

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartRuntimeError
from popxl.lowering.pipeline import optimise
from popxl.ssa.ir import LOOP, all_steps
from popxl.targets import GPU
from popxl.targets.gpu import prefetch
from tests.lowering.helpers import lowered
from tests.programs import load, run, store
from tests.targets.gpu_programs import program, use_the_gpu_target

ENTRIES, REPLICAS, TURNS = 5, 4, 5


@pytest.fixture(autouse=True)
def prefetching(monkeypatch, request):
    use_the_gpu_target(monkeypatch, request)
    monkeypatch.setattr(prefetch, "LARGE_ENTRY_BYTES", 0)


class InNumPy:
    def __init__(self, rows):
        self.rows = rows.copy()

    def load(self, i):
        return self.rows[i].copy()

    def store(self, i, x):
        self.rows[i] = x

    def store_if(self, condition, i, x):
        if condition:
            self.store(i, x)


class InPopXL:
    def __init__(self, rows):
        self.buffer = popxl.remote_buffer(rows.shape[1:], rows.dtype, len(rows))
        for i in range(len(rows)):
            self.store(i, rows[i])

    def load(self, i):
        return ops.remote_load(self.buffer, i)

    def store(self, i, x):
        ops.remote_store(self.buffer, i, x)

    def store_if(self, condition, i, x):
        sides = popxl.gir().create_graph(self.store, i, x), popxl.gir().create_graph(lambda: None)
        ops.conditional(ops.cast(condition, popxl.bool), *sides, [i, x])


def only_loads(buffer, x, i):
    return x * 3 + buffer.load(i), (i + 1) % ENTRIES


def updates_in_place(buffer, x, i):
    x = x * 3 + buffer.load(i)
    buffer.store(i, x)
    return x, (i + 2) % ENTRIES


def stores_what_the_next_turn_loads(buffer, x, i):
    x = x * 3 + buffer.load(i)
    buffer.store((i + 1) % ENTRIES, x - 1)
    buffer.store((i * 2) % ENTRIES, x + 1)  # For one offset, this overwrites the other store.
    return x, (i + 1) % ENTRIES


def loads_between_stores(buffer, x, i):
    buffer.store((i * i) % ENTRIES, x)
    x = x * 3 + buffer.load(i)
    buffer.store(1, x)
    buffer.store(i, x + 5)
    return x - buffer.load(2), (i + 1) % ENTRIES


def follows_the_data(buffer, x, i):
    x = x + buffer.load(i)
    buffer.store(i, x)
    return x, x[0] % ENTRIES


def stores_in_a_branch(buffer, x, i):
    x = x * 3 + buffer.load(i)
    buffer.store_if(i % 2, (i + 1) % ENTRIES, x)
    return x, (i + 1) % ENTRIES


TURN_KINDS = [
    only_loads,
    updates_in_place,
    stores_what_the_next_turn_loads,
    loads_between_stores,
    follows_the_data,
    stores_in_a_branch,
]
ROWS = np.random.default_rng(0).integers(1, 99, (REPLICAS, ENTRIES, 100), np.int32)


def repeated(turn, is_loop=True):
    def build(rows, i):
        buffer, x = InPopXL(rows), rows[0]
        graph = popxl.gir().create_graph(popxl.in_sequence()(lambda x, i: turn(buffer, x, i)), x, i)
        for _ in range(1 if is_loop else TURNS):
            x, i = ops.repeat(graph, TURNS, x, i) if is_loop else ops.call(graph, x, i)
        return x, *map(buffer.load, range(ENTRIES))

    return build


def check(turn, is_loop, placement):
    starts = np.arange(REPLICAS, dtype=np.int32)
    actual = run(repeated(turn, is_loop), ROWS, starts, replicas=REPLICAS, placement=placement)
    for replica, i in enumerate(starts):
        buffer, x = InNumPy(ROWS[replica]), ROWS[replica, 0]
        for _ in range(TURNS):
            x, i = turn(buffer, x, i)
        np.testing.assert_array_equal([each[replica] for each in actual], [x, *buffer.rows])


def test_a_loop_sees_what_the_turn_before_stored():
    check(stores_what_the_next_turn_loads, True, "spread")


@pytest.mark.long
@pytest.mark.parametrize(("is_loop", "placement"), [(True, "mixed"), (False, "spread")])
@pytest.mark.parametrize("turn", TURN_KINDS)
def test_loops_and_unrolled_ones_give_the_same_values(turn, is_loop, placement):
    check(turn, is_loop, placement)


def carried_rows(turn):
    ir = program(repeated(turn), ROWS[0], np.int32(0))
    (loop,) = [
        step
        for step in all_steps(optimise(lowered(ir), GPU))
        if step.op is LOOP and step.attrs["count"]
    ]
    return sum(temp.shape == ROWS.shape[2:] for temp in loop.outputs) - 1


@pytest.mark.parametrize(
    ("turn", "rows"),
    [(only_loads, 1), (updates_in_place, 1), (follows_the_data, 0), (stores_in_a_branch, 0)],
)
def test_a_loop_carries_the_entries_whose_offsets_are_known_early(turn, rows):
    assert carried_rows(turn) == rows


def counted(start, step, offset_of, turns=TURNS, store_at=lambda i: i):
    """Return what builds a loop whose counter starts at a constant."""

    def turn(buffer, x, i):
        x = x * 3 + buffer.load(offset_of(i))
        buffer.store(store_at(offset_of(i)), x)
        return x, i + step

    def build(rows):
        buffer, x, i = InPopXL(rows), rows[0], popxl.constant(start)
        graph = popxl.gir().create_graph(popxl.in_sequence()(lambda x, i: turn(buffer, x, i)), x, i)
        return ops.repeat(graph, turns, x, i)[0], *map(buffer.load, range(ENTRIES))

    def in_numpy(rows):
        buffer, x, i = InNumPy(rows), rows[0], start
        for _ in range(turns):
            x, i = turn(buffer, x, i)
        return x, *buffer.rows

    return build, in_numpy


def op_names(build):
    return [step.op.name for step in all_steps(optimise(lowered(program(build, ROWS[0])), GPU))]


@pytest.mark.parametrize(
    ("loop", "is_forwarded"),
    [
        (counted(0, 1, lambda i: ENTRIES - 1 - i), False),
        pytest.param(counted(2, -1, lambda i: i * 2, turns=3), False, marks=pytest.mark.long),
        (counted(0, 1, lambda i: i, turns=4, store_at=lambda i: i + 1), True),
    ],
)
def test_offsets_that_a_counter_keeps_in_range_are_not_checked(loop, is_forwarded):
    build, in_numpy = loop
    assert "check" not in op_names(build) and ("overwrite_if" in op_names(build)) == is_forwarded
    np.testing.assert_array_equal(run(build, ROWS[0]), in_numpy(ROWS[0]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "offset"),
    [
        (counted(1, 1, lambda i: i), ENTRIES),
        (counted(3, -1, lambda i: i), -1),
        (counted(0, 1, lambda i: i, store_at=lambda i: i + 1), ENTRIES),
        (counted(0, 1, lambda i: i * i), 9),
        (counted(0, 2**30, lambda i: i * 2), -(2**31)),
    ],
)
def test_an_offset_that_a_counter_takes_out_of_range_still_raises(loop, offset):
    with pytest.raises(PopartRuntimeError, match=f"is {offset}, which"):
        run(loop[0], ROWS[0])


@pytest.mark.long
def test_a_loop_is_checked_if_any_of_its_sites_needs_that():
    def build(rows):
        buffer, x = InPopXL(rows), rows[0]
        turn = popxl.gir().create_graph(
            lambda x, i: (x + buffer.load(i), i + 1), x, popxl.constant(0)
        )
        return [ops.repeat(turn, 3, x, start)[0] for start in (0, 3, 1)]

    with pytest.raises(PopartRuntimeError, match=f"is {ENTRIES}, which"):
        run(build, ROWS[0])


def test_a_row_that_is_read_after_the_last_product_is_not_carried():
    def turn(buffer, x, i):
        x = x + x @ buffer.load(i)
        return x + buffer.load((i + 2) % ENTRIES), (i + 1) % ENTRIES

    assert carried_rows(turn) == 1


def test_small_entries_are_loaded_where_they_were(monkeypatch):
    monkeypatch.setattr(prefetch, "LARGE_ENTRY_BYTES", ROWS[0, 0].nbytes + 1)
    assert carried_rows(only_loads) == 0


@pytest.mark.parametrize(("placement", "step"), [("spread", 1), ("folded", -1)])
def test_only_an_offset_that_is_really_used_can_be_out_of_range(placement, step):
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((4096,), popxl.bfloat16, ENTRIES)
        for i in range(ENTRIES):
            popxl.remote_variable(np.full(4096, i + 1), buffer, i, popxl.bfloat16)

        @popxl.in_sequence()
        def turn(total, i):
            entry = ops.remote_load(buffer, i)
            ops.remote_store(buffer, i, entry * 2)
            return total + entry, i + step

        starts, start = load(np.int32(0))
        total = ops.init((4096,), popxl.bfloat16)
        totals = store(ops.repeat(ir.create_graph(turn, total, start), ENTRIES, total, start)[0])
    first = np.full(2, 0 if step > 0 else ENTRIES - 1, np.int32)
    with popxl.Session(ir, placement=placement) as session:
        assert (session.run({starts: first})[totals] == 15).all()
        with pytest.raises(PopartRuntimeError, match=f"is {ENTRIES if step > 0 else -1}, which"):
            session.run({starts: first + step})
        # The refused store changed nothing, so only the first entry has been doubled just once.
        assert (session.run({starts: first})[totals] == 60 - 2 * (first[0] + 1)).all()


def test_a_custom_op_that_finds_the_offset_is_not_run_an_extra_time():
    calls = []

    def following(i):
        calls.append(int(i))
        return np.int32(i + 1)

    @popxl.custom_op
    def advance(i):
        return jax.pure_callback(following, jax.ShapeDtypeStruct((), np.int32), i)

    def turn(buffer, x, i):
        i = advance(i)
        return x + buffer.load(i), i

    total, *_ = run(repeated(turn), ROWS[0], np.int32(-1))
    np.testing.assert_array_equal(total, ROWS[0, 0] + ROWS[0].sum(0))
    assert calls == [-1, 0, 1, 2, 3]
