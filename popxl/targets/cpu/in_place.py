"""Barriers that keep XLA from moving work to where it makes an update in place go wrong.

| Between | Without it, XLA may |
|---|---|
| loading an entry and the buffer's next use | delay the load past a store, and copy the buffer |
| reading a part and patching another | delay the read past the patch, and copy the whole |
| a patch and its next reader | repeat the patch inside the reader, and copy the whole for it |
| computing a patch and applying it | fuse the two, and read elements that it has overwritten |
"""

from collections.abc import Sequence

from jax import Array, lax

from popxl.core.ir import Mode
from popxl.lowering.barrier import BARRIER
from popxl.lowering.functionalise import tables
from popxl.lowering.functionalise.contents import PATCHES, write_back
from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Function, Step, Temp, callees_first
from popxl.ssa.rewrite import Rewriter, pattern, rewrite
from popxl.targets.cpu.tuning import TUNING
from popxl.xla.control_flow import is_own_site
from popxl.xla.primitives import READS, SLICE, names
from popxl.xla.tracing import apply

_PATCHES, _READS = names("dynamic_update_slice scatter scatter-add"), (*READS, SLICE)


def order_partial_updates(main: Function) -> Function:
    """Put barriers around each step that overwrites a part of a larger array."""
    return rewrite(main, _store, _write_back, _patch)


def _behind_a_barrier(rewriter: Rewriter, temps: Sequence[Temp]) -> Sequence[Temp]:
    return rewriter.emit_all(BARRIER, temps, temps, {})


@pattern(tables.store_entry)
def _store(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
    return _behind_a_barrier(rewriter, rewriter.copy(step))


@pattern(write_back)
def _write_back(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    content, *wholes = step.inputs
    if content.nelms >= sum(whole.nelms for whole in wholes):
        return None
    return rewriter.copy(step, [*_behind_a_barrier(rewriter, [content]), *wholes])


@pattern()
def _patch(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    position = PATCHES.get(step.op)
    if position is None:
        return None
    inputs = list(step.inputs)
    (inputs[position],) = _behind_a_barrier(rewriter, [inputs[position]])
    outputs = rewriter.copy(step, inputs)
    is_in_place = step.node is not None and step.node.mode is Mode.IN_PLACE
    return _behind_a_barrier(rewriter, outputs) if is_in_place else outputs


def read_before_patching(main: Function) -> Function:
    """Make each patch of a large array wait for the steps that read parts of that array."""
    ordered: dict[Function, Function] = {}
    for function in callees_first(main, is_own_site):
        ordered[function] = _reads_first(function, ordered)
    return ordered[main]


def _reads_first(function: Function, callees: dict[Function, Function]) -> Function:
    rewriter, unread = Rewriter(function), _reads_of_patched(function)
    if not unread and all(callees.get(f, f) is f for s in function.steps for f in s.functions):
        return function
    waiting: dict[Temp, Step] = {}  # The patches that are put off, by their results.

    def run(step: Step) -> None:
        for temp in step.inputs:
            if temp in waiting:
                run(waiting.pop(temp))
        rewriter.node, inputs = step.node, rewriter.current(step.inputs)
        functions = tuple(callees.get(f, f) for f in step.functions)
        rewriter.append(Step(step.op, inputs, step.outputs, step.attrs, step.node, functions))
        if step.op in _PATCHES:
            unread.pop(step.inputs[0], None)  # It is too late for any other reads.
        elif step.op in _READS and unread.get(step.inputs[0]):
            unread[step.inputs[0]] -= 1
            tied = apply(rewriter, _barrier, inputs[0], *step.outputs)
            rewriter.substitute([step.inputs[0], *step.outputs], tied)

    for step in function.steps:
        if step.op in _PATCHES and unread.get(step.inputs[0]):
            waiting[step.outputs[0]] = step
        else:
            run(step)
    while waiting:
        run(waiting.pop(next(iter(waiting))))
    return rewriter.finish(function.name, function.params, rewriter.current(function.results))


def _reads_of_patched(function: Function) -> dict[Temp, int]:
    """Count the reads of each large array that one step patches, and that others only read from."""
    counts = {}
    for step in function.steps:
        if step.op in _PATCHES and (whole := step.inputs[0]).nelms >= TUNING.large_array:
            others = [user for user in function.users[whole] if user is not step]
            if others and all(user and user.op in _READS for user in others):
                counts[whole] = len(others)
    return counts


def _barrier(*arrays: Array) -> Sequence[Array]:
    return lax.optimization_barrier(arrays)


KERNEL = Kernel(tables.IN_ORDER, BARRIER.compute, is_required=True)
