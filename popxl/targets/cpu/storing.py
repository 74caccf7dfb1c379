"""Deciding what XLA must store, so that a network's cost is linear in its depth.

XLA copies a cheap producer into every kernel that reads it, with no bound. So a residual stream is
never stored, and the kernels of block n add up all earlier blocks again. This pass works out what
computing each array from stored ones would cost, and puts a barrier on a dear one that several
kernels read. Storing every such array would be slower, since a barrier also fixes its layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from popxl.ssa.ir import CALL, CONSTANT, LOOP, Function, Step, Temp, callees_first
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import BITCAST, ELEMENTWISE, LITERAL, PRODUCTS, READS, VIEWS, names
from popxl.xla.tracing import apply

FUSED = frozenset(
    (
        *ELEMENTWISE,
        *VIEWS,
        *READS,
        BITCAST,
        LITERAL,
        CONSTANT,
        *names("concatenate iota pad rev split"),
    )
)
READ_STORED = (*PRODUCTS, *names("ffi_call"))
_DEAR = frozenset[object](range(1 + int(TUNING.most_recomputed / TUNING.primitive_cost)))


def stored(x: Array) -> Array:
    """Return `x`, which XLA must compute once and hold in memory with its axes in this order."""
    # A barrier alone lets XLA keep the layout from before a transpose, and copy it afterwards.
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))


class _Work(NamedTuple):
    """What a kernel that computes an array repeats: reading stored arrays, and arithmetic."""

    reads: frozenset[Temp] = frozenset()
    primitives: frozenset[object] = frozenset()

    def passes_over(self, result: Temp) -> float:
        """Return the cost, where a pass over an array as large as `result` is 1."""
        reading = sum(min(temp.nelms / result.nelms, 1) for temp in self.reads)
        return reading + TUNING.primitive_cost * len(self.primitives)


def store_shared_results(main: Function) -> Function:
    """Put a barrier on each dear array that several kernels would compute again."""
    chosen: set[tuple[Function, Temp]] = set()
    results: dict[Function, list[_Work]] = {}
    for function in callees_first(main, _is_left_alone):
        works, shared = _Works(), _read_by_several_kernels(function)
        for step in function.steps:
            for temp, work in zip(step.outputs, works.of_outputs(step, results), strict=False):
                is_worth_it = temp in shared and temp.nelms >= TUNING.smallest_stored
                if is_worth_it and work.passes_over(temp) > _most_passes(function, temp):
                    chosen.add((function, temp))
                else:
                    works[temp] = work
        results[function] = [works[temp] for temp in function.results]

    @pattern()
    def store(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        flags = [(rewriter.original, temp) in chosen for temp in step.outputs]
        if not any(flags):
            return None
        return [
            apply(rewriter, lax.optimization_barrier, temp)[0] if is_chosen else temp
            for temp, is_chosen in zip(rewriter.copy(step), flags, strict=True)
        ]

    return rewrite(main, store, skips=_is_left_alone) if chosen else main


def _most_passes(function: Function, temp: Temp) -> float:
    """What a product or a native kernel reads is stored anyway. Redoing it keeps more alive."""
    is_stored = any(user and user.op in READ_STORED for user in function.users[temp])
    return TUNING.most_recomputed_operand if is_stored else TUNING.most_recomputed


def _is_left_alone(site: Step) -> bool:
    """XLA makes one kernel of a small loop, unless any loop of the program has a barrier."""
    return is_own_site(site) or (site.op is LOOP and _operands_in(site) <= TUNING.small_loop)


def _operands_in(step: Step) -> int:
    """Count the elements that arithmetic reads in one turn of `step`, until they are too many."""
    count = sum(x.nelms for x in step.inputs) if step.op in (*ELEMENTWISE, *PRODUCTS) else 0
    for inner in (inner for function in step.functions for inner in function.steps):
        if (count := count + _operands_in(inner)) > TUNING.small_loop:
            break
    return count


class _Works(dict[Temp, _Work]):
    """The work for each array of one function. One that is not listed is stored."""

    def __missing__(self, temp: Temp) -> _Work:
        return _Work(frozenset([temp]))

    def of_outputs(self, step: Step, results: dict[Function, list[_Work]]) -> list[_Work]:
        """Return the work for each output of `step`, or nothing if it is a kernel's end."""
        if step.op is CALL:  # XLA inlines it.
            arguments = dict(zip(step.functions[0].params, step.inputs, strict=True))
            return [
                self._joined(
                    [arguments[temp] for temp in work.reads if temp in arguments],
                    _Work(
                        frozenset(_local(temp) for temp in work.reads if temp not in arguments),
                        frozenset((step, each) for each in work.primitives),
                    ),
                )
                for work in results[step.functions[0]]
            ]
        if step.op not in FUSED:
            return []
        own = _Work(primitives=frozenset([step] if step.op in ELEMENTWISE else []))
        return [self._joined(step.inputs, own)] * len(step.outputs)

    def _joined(self, inputs: Sequence[Temp], own: _Work) -> _Work:
        works = [self[temp] for temp in inputs]
        reads = own.reads.union(*(work.reads for work in works))
        primitives = own.primitives.union(*(work.primitives for work in works))
        if len(primitives) * TUNING.primitive_cost > 2 * TUNING.most_recomputed:
            # It is dear however it goes on. Without the details, a long chain is cheap to follow.
            return _Work(primitives=_DEAR)
        return _Work(reads, primitives)


def _local(temp: Temp) -> Temp:
    """Return a callee's array as that of one call."""
    return Temp(temp.shape, temp.dtype)


def _read_by_several_kernels(function: Function) -> set[Temp]:
    """Return the arrays at which the ways to different kernels part."""
    kernels: dict[Temp, object] = {}  # One step, or an object of its own for several.
    forks: set[Temp] = set()

    def note(temp: Temp, kernel: object) -> None:
        if kernels.setdefault(temp, kernel) is not kernel:
            kernels[temp] = object()
            forks.add(temp)

    for temp in function.results:
        note(temp, temp)
    for step in reversed(function.steps):
        ends = {kernels[temp] for temp in step.outputs if temp in kernels}
        kernel = ends.pop() if step.op in FUSED and len(ends) == 1 else step
        for temp in step.inputs:
            note(temp, kernel)
        if step.op is CALL:  # The callee may read an argument any number of times.
            forks.update(step.inputs)
    return forks
