"""Keeping a forward pass that is run again for its gradient apart from its first run.

    y, saved = block(x)                     y, saved = block(x)
    ...                                     ...
    _, saved = block(x)              ->     x', g' = barrier(x, g)
    dx = block_grad(g, saved)               _, saved = block(x')
                                            dx = block_grad(g', saved)

A program does this so as not to keep `saved`. But XLA would see that both calls compute the same,
merge them, and keep it after all. Behind the barrier it cannot see that, and the second call also
waits until the gradient `g` has arrived.

Such calls are found as XLA would find them: by numbering values, with all calls looked through.
Those of `popxl.function(recompute=True)` are marked too, as numbering does not see into loops.

XLA would also leave the gradients of the weights until last, and keep every block's `saved` for
them. So a second pass makes each barrier wait for all that was computed from the one before it.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from popxl.core.op import Forward, ops_in
from popxl.lowering.barrier import BARRIER
from popxl.lowering.functionalise import tables
from popxl.ssa.ir import CALL, CONSTANT, Function, Step, Temp, all_steps
from popxl.ssa.rewrite import Rewriter, pattern, rewrite

_RECOMPUTE = replace(BARRIER, name="recompute")
_STORES = tables.store_entry, tables.write_row


def keep_recomputation(main: Function) -> Function:
    """Put a barrier before each call that only repeats earlier work for the sake of a gradient.

    Run it before inlining, which removes the calls.
    """
    if not any(map(_is_gradient, all_steps(main))):
        return main
    numbering = _Numbering()
    numbering.walk(main, [numbering.unknown(is_given=True) for _ in main.params])

    @pattern(CALL)
    def fence(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        if not (fenced := numbering.fenced.get(site.outputs)):
            return None
        original = rewriter.original.producers[site.outputs[0]]
        temps = rewriter.current(fenced)
        rewriter.substitute(fenced, rewriter.emit_all(_RECOMPUTE, temps, temps, {}))
        return rewriter.copy(site, rewriter.current(original.inputs))

    return rewrite(main, fence) if numbering.fenced else main


def order_recomputation(main: Function) -> Function:
    """Let no recomputation start before the gradients of the one before it are all there.

    Run it after pruning and after hoisting sums, neither of which gets past a barrier.
    """
    steps = all_steps(main)
    if not any(step.op is _RECOMPUTE for step in steps):
        return main
    # XLA may copy a remote buffer or a stream's table to pass it through a barrier.
    stores = [step for step in steps if step.op in _STORES]
    table_types = {(step.outputs[0].shape, step.outputs[0].dtype) for step in stores}
    unfinished = functools.cache(_unfinished)

    def but_tables(temps: Sequence[Temp]) -> list[Temp]:
        return [temp for temp in temps if (temp.shape, temp.dtype) not in table_types]

    @pattern(_RECOMPUTE)
    def wait(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
        awaited = but_tables(unfinished(rewriter.original)[step.outputs])
        temps = *step.inputs, *rewriter.current(awaited)
        outputs = rewriter.emit_all(_RECOMPUTE, temps, temps, {})
        rewriter.substitute(awaited, outputs[len(step.inputs) :])
        return outputs[: len(step.inputs)]

    @pattern(CALL)
    def tie_results(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
        """The next recomputation is in another call, so it waits through the result it takes."""
        if not any(step.op is _RECOMPUTE for step in site.functions[0].steps):
            return None
        results = rewriter.copy(site)
        temps = but_tables(results)
        tied = dict(zip(temps, rewriter.emit_all(BARRIER, temps, temps, {}), strict=True))
        return [tied.get(temp, temp) for temp in results]

    return rewrite(main, wait, tie_results)


def _unfinished(function: Function) -> dict[tuple[Temp, ...], list[Temp]]:
    """For each barrier, return what is computed from the one before it and is read after it."""
    unread = {temp: len(users) for temp, users in function.users.items()}
    derived: dict[Temp, None] = {}
    found = {}
    for step in function.steps:
        # No barrier waits for a table, so it waits for what is stored there instead.
        for temp in () if step.op in _STORES else step.inputs:
            unread[temp] -= 1
        if step.op is _RECOMPUTE:
            found[step.outputs] = [temp for temp in derived if unread[temp]]
            derived = dict.fromkeys(step.outputs)
        elif any(temp in derived for temp in step.inputs):
            derived.update(dict.fromkeys(step.outputs))
    return found


class _Number(NamedTuple):
    """Stands for a value. Two temporaries with the same number hold the same.

    Attributes:
        is_constant: It depends on nothing but constants.
        is_given: It is a weight, or something else that exists before the run starts.
        is_gradient: It depends on a gradient op.
    """

    serial: int
    is_constant: bool = False
    is_given: bool = False
    is_gradient: bool = False


class _Numbering:
    """Value numbering, which notes the calls that give nothing new.

    Attributes:
        fenced: For the outputs of each call that recomputes, what goes through its barrier.
    """

    def __init__(self) -> None:
        self.fenced: dict[tuple[Temp, ...], dict[Temp, None]] = defaultdict(dict)
        self._count = 0
        self._computed: dict[object, list[_Number]] = {}
        self._walked: set[Function] = set()
        self._identity = functools.cache(_identity)
        self._has_gradient = functools.cache(self._find_gradient)

    def unknown(self, **facts: bool) -> _Number:
        """Return a number that no other value has."""
        self._count += 1
        return _Number(self._count, **facts)

    def walk(self, function: Function, arguments: Sequence[_Number]) -> list[_Number]:
        """Number the temporaries of one call of `function`, and return those of its results."""
        numbers = dict(zip(function.params, arguments, strict=True))
        for step in function.steps:
            inputs, before = [numbers[temp] for temp in step.inputs], self._count
            if step.op is CALL:
                outputs = self.walk(step.functions[0], inputs)
                is_asked_for = step.node and step.node.attrs.get("recomputes")
                if outputs and (is_asked_for or all(number.serial <= before for number in outputs)):
                    self._note_repeat(function, step, numbers)
            else:
                outputs = self._number(step, inputs)
            numbers.update(zip(step.outputs, outputs, strict=True))
        return [numbers[temp] for temp in function.results]

    def _number(self, step: Step, inputs: Sequence[_Number]) -> list[_Number]:
        # XLA merges nothing into or out of a loop or a branch, so each is a world of its own.
        for body in set(step.functions) - self._walked:
            self._walked.add(body)
            self.walk(body, [self.unknown() for _ in body.params])
        key = self._identity(step), *inputs
        if key not in self._computed:
            is_constant = all(number.is_constant for number in inputs)
            is_gradient = self._has_gradient(step) or any(number.is_gradient for number in inputs)
            self._computed[key] = [
                self.unknown(is_constant=is_constant, is_gradient=is_gradient) for _ in step.outputs
            ]
        return self._computed[key]

    def _note_repeat(self, function: Function, site: Step, numbers: dict[Temp, _Number]) -> None:
        """`numbers` holds just the temporaries that are defined before `site`."""
        users = dict.fromkeys(user for temp in site.outputs for user in function.users[temp])
        backward = [user for user in users if user and self._has_gradient(user)]
        variable = [temp for temp in site.inputs if not numbers[temp].is_constant]
        if backward and variable and not self._has_gradient(site):
            # Hiding the activations is enough, so the weights are left in sight of other passes.
            hidden = [temp for temp in variable if not numbers[temp].is_given] or variable
            ready = [temp for user in backward for temp in user.inputs if temp in numbers]
            awaited = [temp for temp in ready if numbers[temp].is_gradient]
            self.fenced[site.outputs].update(dict.fromkeys([*hidden, *awaited]))

    def _find_gradient(self, step: Step) -> bool:
        inside = (inner for function in step.functions for inner in function.steps)
        return _is_gradient(step) or any(map(self._has_gradient, inside))


def _is_gradient(step: Step) -> bool:
    return isinstance(step.attrs.get("forward"), Forward)


def _identity(step: Step) -> object:
    """Return what two steps have in common if they give the same for the same inputs."""
    if step.op is CONSTANT:
        value = step.attrs["value"]
        return value.shape, value.dtype, hashlib.sha1(value.data.tobytes()).digest()
    return step.op, repr(step.attrs), step.functions, *ops_in(step.attrs)
