"""Replacing calls by the steps of their functions, so that patterns can match across them."""

from collections import Counter
from collections.abc import Callable, Sequence

from popxl.ssa.ir import CALL, LOOP, Function, Step, Temp, all_steps
from popxl.ssa.rewrite import Rewriter, pattern, rewrite


def inline(main: Function, is_wanted: Callable[[Step], bool]) -> Function:
    """Inline the calls that `is_wanted` picks. A loop of one iteration counts as a call."""
    # The driver hands over copies of steps, which have the outputs of the originals.
    wanted = {step.outputs for step in all_steps(main) if _runs_once(step) and is_wanted(step)}

    @pattern(CALL, LOOP)
    def inline_call(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        if site.outputs not in wanted:
            return None
        (callee,) = site.functions
        copies = dict(zip(callee.params, site.inputs, strict=True))
        for step in callee.steps:
            rewriter.node = step.node
            outputs = rewriter.copy(step, [copies[temp] for temp in step.inputs])
            copies.update(zip(step.outputs, outputs, strict=True))
        return [copies[temp] for temp in callee.results]

    return rewrite(main, inline_call) if wanted else main


def inline_single_calls(main: Function) -> Function:
    """Inline each function that only one step runs, which makes the program no larger."""
    sites = Counter(function for step in all_steps(main) for function in step.functions)
    return inline(main, lambda site: sites[site.functions[0]] == 1)


def _runs_once(step: Step) -> bool:
    return step.op is CALL or (step.op is LOOP and step.attrs["count"] == 1)
