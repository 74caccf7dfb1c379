"""Pipelines, run without overlap: each step passes through all stages before the next begins.

Every stage still sees the steps in order, so the values are those of an overlapped pipeline. No
step overtakes another, so a tensor needs no stash to last until a later stage.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import popxl
from popxl import Tensor
from popxl.ops.call import CallSiteInfo
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons import _core


class StageContext:
    """Assigns the ops of a pipeline to its stages. `pipelined_execution` yields one."""

    def __init__(self) -> None:
        self._open: list[int] = []
        self._stages: dict[Hashable, int] = {}

    @contextmanager
    def stage(self, i: int) -> Iterator[None]:
        """Put new ops into stage `i`, counted from 0."""
        if i < 0:
            raise ValueError(f"Stages are counted from 0, so there is no stage {i}.")
        self._open.append(i)
        try:
            yield
        finally:
            self._open.pop()

    def _current(self) -> int:
        if not self._open:
            raise RuntimeError(
                "Every op of a pipeline needs a stage. Add it inside `with pipeline.stage(i):`."
            )
        return self._open[-1]

    def _record(self, op: Hashable) -> None:
        self._stages[op] = self._current()

    def stash_and_restore_tensor(self, t: Tensor, from_stage: int | None = None) -> Tensor:
        """Return the value that `t` had in an earlier stage, by default its producer's."""
        current = self._current()
        source = self._stages.get(_core.op_of(t)) if from_stage is None else from_stage
        if source is None:
            raise RuntimeError(f"No stage of this pipeline makes {t}. Pass `from_stage`.")
        if current <= source:
            raise TypeError(
                f"{t} is stashed in stage {source}, so it can only be restored in a later stage, "
                f"not in stage {current}."
            )
        return t

    def stash_and_restore_activations(
        self, call_info: CallSiteInfo, grad_info: GradGraphInfo
    ) -> dict[Tensor, Tensor]:
        """Return the saved tensors of a call in this or an earlier stage, for its gradient."""
        saved, source = grad_info.inputs_dict(call_info), self._stages.get(_core.op_of(call_info))
        if source != self._current():
            for t in saved.values():
                if _core.op_of(t) in self._stages:
                    self.stash_and_restore_tensor(t, source)
        return saved


@contextmanager
def pipelined_execution(steps: int) -> Iterator[StageContext]:
    """Run the ops that the block adds to the current graph `steps` times.

    Each must be added inside a `stage` of what this yields. The block can read and write tensors
    from before it, but its own results cannot be used after it.
    """
    if steps < 1:
        raise ValueError(f"A pipeline needs at least one step, but `steps` is {steps}.")
    graph = popxl.gcg()
    pipeline, start = StageContext(), _core.op_count(graph)
    # Stages follow one another, so a write in one is ordered against the reads in another.
    with popxl.in_sequence():
        hook = graph.register_op_created_hook(pipeline._record)
        try:
            yield pipeline
        finally:
            graph.remove_op_created_hook(hook)
        _core.move_into_loop(graph, start, steps, "pipeline")
