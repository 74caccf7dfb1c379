"""Barriers that keep XLA from moving work to where it makes an update in place go wrong.

| Between | Without it, XLA may |
|---|---|
| loading an entry and the buffer's next use | delay the load past a store, and copy the buffer |
| a patch and its next reader | repeat the patch inside the reader, and copy the whole for it |
| computing a patch and applying it | fuse the two, and read elements that it has overwritten |
"""

from collections.abc import Sequence

from popxl.core.ir import Mode
from popxl.lowering.barrier import BARRIER
from popxl.lowering.functionalise import tables
from popxl.lowering.functionalise.storage import PATCHES, write_back
from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Rewriter, pattern, rewrite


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


KERNEL = Kernel(tables.IN_ORDER, BARRIER.compute, is_required=True)
