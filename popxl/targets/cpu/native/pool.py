"""Sharing the tasks of a kernel with the threads of XLA's pool.

The calling thread puts a *job* on offer, and works through its tasks. Helpers from the pool take
tasks too, so the job never waits for one that is slow to start. Waking a thread costs more than a
small product, so a helper looks out for further jobs for a moment before it goes back to the pool.

The tasks are cut into *portions*, and a thread starts with the same one in each job. So it tends to
read the rows that it wrote in the job before, which are in its own cache.
"""

import time

import numpy as np

from popxl.targets.cpu.native import ffi
from popxl.targets.cpu.native.builder import (
    BOOL,
    INDEX,
    Pointer,
    Value,
    Variable,
    address_of,
    array,
    call,
    call_address,
    constant,
    greatest,
    least,
    loop,
    module,
    repeat_while,
    when,
)

SHARE = "popxl_share"

# Several devices or Sessions may each have a job on offer. Any further one is done alone.
_OFFERS = 8
# How often a thread looks again at once, and how long a helper then goes on, letting others run.
# Meanwhile XLA's own kernels lack that thread, so it only bridges the small ops between two jobs.
_SPINS, _LINGER_NANOSECONDS = 200, 50_000
_WORDS_IN_A_LINE = 8
# A job's first cache line has these words. Each further one has a portion's next task and its end.
_FUNCTION, _FRAME, _PORTIONS = range(3)
_NEXT, _END = range(2)
_MOST_PORTIONS = 16  # Each thread looks into all of them.


class _Word:
    """A word that threads share."""

    def __init__(self, place: Pointer) -> None:
        self._place = place.llvm

    def read(self) -> Value:
        code = module()
        return Value(code.at.load_atomic(self._place, "seq_cst", 8, typ=code.type_of(INDEX)), INDEX)

    def add(self, amount: int) -> Value:
        """Return what it held before."""
        return Value(
            module().at.atomic_rmw("add", self._place, constant(amount).llvm, "seq_cst"), INDEX
        )

    def replace(self, old: Value, new: Value) -> Value:
        """Return whether it held `old`."""
        at = module().at
        return Value(
            at.extract_value(at.cmpxchg(self._place, old.llvm, new.llvm, "seq_cst"), 1), BOOL
        )


class _Board:
    """All that threads share, each word in a cache line of its own."""

    def __init__(self) -> None:
        code = module()
        typed = code.ir.ArrayType(code.type_of(INDEX), _WORDS_IN_A_LINE * (3 + 2 * _OFFERS))
        self._words = code.ir.GlobalVariable(code.llvm, typed, "board")
        self._words.initializer, self._words.align, self._words.linkage = (
            typed(None),
            64,
            "internal",
        )

    def _word(self, line: Value | int) -> _Word:
        return _Word(address_of(self._words).of(INDEX) + line * _WORDS_IN_A_LINE)

    @property
    def helpers(self) -> _Word:
        """How many have been asked for, and have not gone back."""
        return self._word(0)

    @property
    def jobs(self) -> _Word:
        """How many there have ever been."""
        return self._word(1)

    @property
    def tickets(self) -> _Word:
        """How many helpers have ever started."""
        return self._word(2)

    def offer(self, number: Value) -> _Word:
        """The address of a job, or 0."""
        return self._word(3 + 2 * number)

    def visitors(self, number: Value) -> _Word:
        """How many helpers may be looking at that job."""
        return self._word(4 + 2 * number)


def share(frame: Pointer, function: Pointer, first: Value, tasks: Value) -> None:
    """Call `function(frame, task)` for `tasks` numbers from `first`, and wait for all to end."""
    call(SHARE, None, frame, function, first, tasks)


def write_pool() -> None:
    """Write the function behind `share`, which a process has once."""
    code, board = module(), _Board()
    pointer, index = code.ir.PointerType(), code.type_of(INDEX)
    with code.function("popxl_help", [pointer]) as helper:
        _help(board)
    with code.function(SHARE, [pointer, pointer, index, index]) as function:
        frame, task, first, tasks = function.args
        numbers = Value(first, INDEX), Value(tasks, INDEX)
        _share(board, Pointer(frame), Pointer(task), *numbers, address_of(helper))


def _work(job: Pointer, home: Value | int) -> None:
    for number in loop(home, job[_PORTIONS] + home):
        portion = job + (1 + number % job[_PORTIONS]) * _WORDS_IN_A_LINE
        with repeat_while(lambda: _Word(portion + _NEXT).read() < portion[_END]):
            task = _Word(portion + _NEXT).add(1)
            with when(task < portion[_END]):
                call_address(job[_FUNCTION], (job + _FRAME).pointer(), task)


def _share(
    board: _Board, frame: Pointer, function: Pointer, first: Value, tasks: Value, helper: Pointer
) -> None:
    job, taken = array(INDEX, (1 + _MOST_PORTIONS) * _WORDS_IN_A_LINE), Variable(constant(-1))
    threads = least(ffi.pool_size(frame), tasks)
    portions = greatest(least(threads, _MOST_PORTIONS), 1)
    job[_FUNCTION], job[_FRAME], job[_PORTIONS] = function.address, frame.address, portions
    for number in loop(0, portions):
        portion = job + (1 + number) * _WORDS_IN_A_LINE
        portion[_NEXT], portion[_END] = (
            first + tasks * n // portions for n in (number, number + 1)
        )
    with when(tasks > 1):
        for number in loop(0, _OFFERS):
            with when(taken.value < 0), when(board.offer(number).replace(constant(0), job.address)):
                taken.value = number
    with when(taken.value >= 0):
        board.jobs.add(1)
        for _ in loop(board.helpers.read(), threads - 1):
            board.helpers.add(1)
            ffi.schedule(frame, helper)
    _work(job, 0)
    with when(taken.value >= 0):
        # Until its visitors have left, the place stays taken by an address that is no job's.
        board.offer(taken.value).replace(job.address, constant(1))
        spins = Variable(constant(0))
        with repeat_while(lambda: board.visitors(taken.value).read() != 0):
            _pause(spins)
        board.offer(taken.value).replace(constant(1), constant(0))


def _help(board: _Board) -> None:
    seen, ticket = Variable(constant(-1)), board.tickets.add(1)
    with repeat_while(lambda: board.jobs.read() != seen.value):
        seen.value = board.jobs.read()
        for number in loop(0, _OFFERS):
            with when(board.offer(number).read() > 1):
                board.visitors(number).add(1)
                with when((address := board.offer(number).read()) > 1):
                    job = Pointer.at(address, INDEX)
                    _work(job, 1 + ticket % greatest(job[_PORTIONS] - 1, 1))
                board.visitors(number).add(-1)
        spins, deadline = Variable(constant(0)), _now() + _LINGER_NANOSECONDS
        with repeat_while(lambda: (board.jobs.read() == seen.value) & (_now() < deadline)):
            _pause(spins)
    board.helpers.add(-1)


def _pause(spins: Variable) -> None:
    spins.value += 1
    with when(spins.value > _SPINS):
        call("sched_yield", constant(0, np.int32))
    if module().isa.is_x86:
        call("llvm.x86.sse2.pause", None)


def _now() -> Value:
    now = array(INDEX, 2)
    call("clock_gettime", constant(0, np.int32), constant(time.CLOCK_MONOTONIC, np.int32), now)
    return now[0] * 1_000_000_000 + now[1]
