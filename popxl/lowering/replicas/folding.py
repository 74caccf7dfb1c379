"""Deciding along which axes of the fold each temporary differs between a device's replicas.

A value is stored and computed once for each combination of those. Weights, for one, stay shared
within a group as long as only gradients that are all-reduced over it update them.

A branch that replicas may disagree on is *predicated*: both sides run, each with the register
`ACTIVE` saying for whom it counts. Effects obey that mask and results are selected by it. The same
keeps every device in step with the collectives inside a branch, where a missing one would hang XLA.
"""

from collections.abc import Sequence

from popxl.lowering.predication import predicate_sides
from popxl.lowering.replicas.collectives import Group
from popxl.lowering.replicas.exchanges import ACROSS_DEVICES, OWN_ROW, OWN_ROWS, REPEAT_OVER_FOLD
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import BRANCH, CALL, LOOP, Builder, Function, Step, Temp, Varying, varying_in


def fold_replicas(main: Function, varying: Varying, state: int, placement: Placement) -> Function:
    """Return `main` with its temporaries marked, given how the parameters start out varying.

    Its first `state` results are its first parameters in the next run, as in the body of a loop.
    """
    return _Folder(placement).stable(main, varying, state)


class _Folder:
    """Specialises each function once for each pattern of varying parameters."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._specialised: dict[tuple[Function, Varying], Function] = {}
        self._communicating: dict[Function, bool] = {}

    def stable(self, function: Function, varying: Varying, carried: int) -> Function:
        """Specialise a function whose first `carried` results become its first parameters."""
        while True:
            specialised = self._specialise(function, varying)
            results = varying_in(specialised.results)
            grown = _either(varying[:carried], results[:carried]) + varying[carried:]
            if grown == varying:
                return self._widen(specialised, varying[:carried] + results[carried:])
            varying = grown

    def _specialise(self, function: Function, varying: Varying) -> Function:
        if (function, varying) not in self._specialised:
            params = [
                Temp(param.shape, param.dtype, axes)
                for param, axes in zip(function.params, varying, strict=True)
            ]
            builder, new = Builder(), dict(zip(function.params, params, strict=True))
            for step in function.steps:
                builder.node = step.node
                outputs = self._step(builder, step, [new[temp] for temp in step.inputs])
                new.update(zip(step.outputs, outputs, strict=True))
            results = [new[temp] for temp in function.results]
            self._specialised[function, varying] = builder.finish(function.name, params, results)
        return self._specialised[function, varying]

    def _step(self, builder: Builder, step: Step, inputs: Sequence[Temp]) -> Sequence[Temp]:
        functions = step.functions
        if step.op is OWN_ROW and (axes := self._placement.varying(step.attrs["table"])):
            return builder.emit_all(OWN_ROWS, inputs, step.outputs, {**step.attrs, "axes": axes})
        if step.op is CALL:
            functions = (self._specialise(functions[0], varying_in(inputs)),)
        elif step.op is LOOP:
            functions = (self.stable(functions[0], varying_in(inputs), len(step.outputs)),)
            inputs = self._conform(builder, inputs, varying_in(functions[0].params))
        elif step.op is BRANCH:
            communicates = any(map(self._communicates, functions))
            if communicates or inputs[0].varying:
                return self._predicated_branch(builder, step, inputs, communicates)
            return self._branch(builder, step, functions, inputs)
        return builder.emit_all(step.op, inputs, step.outputs, step.attrs, functions)

    def _branch(
        self, builder: Builder, step: Step, functions: Sequence[Function], inputs: Sequence[Temp]
    ) -> Sequence[Temp]:
        sides = [self._specialise(function, varying_in(inputs[1:])) for function in functions]
        varying = _either(*(varying_in(side.results) for side in sides))
        widened = tuple(self._widen(side, varying) for side in sides)
        return builder.emit_all(BRANCH, inputs, step.outputs, step.attrs, widened)

    def _predicated_branch(
        self, builder: Builder, step: Step, inputs: Sequence[Temp], communicates: bool
    ) -> Sequence[Temp]:
        """Run each side for the replicas that take it. One that none takes is still skipped."""
        fold, replicas = self._placement.fold, range(self._placement.replicas)
        voters = Group.of(
            builder, self._placement, None if communicates else tuple(r // fold for r in replicas)
        )

        def if_any_takes_it(sides: Sequence[Function], operands: Sequence[Temp]) -> Sequence[Temp]:
            return self._branch(builder, step, sides, [voters.reduce(operands[0], "or"), *operands])

        return predicate_sides(
            builder, step.functions, inputs, step.attrs["threaded"], if_any_takes_it
        )

    def _communicates(self, function: Function) -> bool:
        if function not in self._communicating:
            self._communicating[function] = any(
                step.op in ACROSS_DEVICES or any(map(self._communicates, step.functions))
                for step in function.steps
            )
        return self._communicating[function]

    def _widen(self, function: Function, varying: Varying) -> Function:
        """Return `function` with its results repeated until they vary as `varying` says."""
        builder = Builder(list(function.steps))
        results = self._conform(builder, function.results, varying)
        return Function(function.name, function.params, builder.steps, results)

    def _conform(self, builder: Builder, temps: Sequence[Temp], varying: Varying) -> list[Temp]:
        return [
            temp
            if axes == temp.varying
            else builder.emit(REPEAT_OVER_FOLD, temp, axes=axes, out=temp)
            for temp, axes in zip(temps, varying, strict=True)
        ]


def _either(first: Varying, second: Varying) -> Varying:
    return tuple(a | b for a, b in zip(first, second, strict=True))
