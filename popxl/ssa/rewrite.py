"""The rewrite driver: one sweep that offers each step to the patterns for its op.

    @pattern(_negate)
    def cancel_negations(rewriter, step):
        inner = rewriter.producer(step.inputs[0])
        if inner is None or inner.op is not _negate:
            return None
        return inner.inputs

A pattern returns the temporaries that replace the step's outputs, and may emit steps to make them.
It returns None if the step is nothing like what it looks for. For a near miss it raises `NoMatch`,
whose reason is logged. The steps that it emits are not offered again, but later patterns see them
as producers. Steps that become dead are dropped.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from popxl._base import fallback
from popxl._base.log import Logger
from popxl.ssa.ir import AnyOp, Builder, Function, Step, Temp, callees_first

_log = Logger("pattern")


class NoMatch(Exception):
    """Says why a pattern leaves alone a step that looks like a match."""


class Rewriter(Builder):
    """The new version of a function, up to the step that is being matched."""

    def __init__(self, original: Function) -> None:
        super().__init__()
        self.original = original
        self._producers: dict[Temp, Step] = {}
        self._replacements: dict[Temp, Temp] = {}

    def append(self, step: Step) -> None:
        """Append a step that is already made."""
        self.steps.append(step)
        self._producers.update(dict.fromkeys(step.outputs, step))

    def producer(self, temp: Temp) -> Step | None:
        """Return the step that makes `temp`, or None for a parameter."""
        return self._producers.get(temp)

    def current(self, temps: Iterable[Temp]) -> tuple[Temp, ...]:
        """Return what stands for temporaries of the original function by now."""
        return tuple([self._replacements.get(temp, temp) for temp in temps])

    def substitute(self, old: Iterable[Temp], new: Iterable[Temp]) -> None:
        """Let the steps that are still to come read `new` in place of `old`."""
        self._replacements.update(zip(old, new, strict=True))

    def copy(self, step: Step, inputs: Iterable[Temp] | None = None) -> tuple[Temp, ...]:
        """Emit `step` again, perhaps on other inputs of the same types, and return its outputs."""
        inputs = step.inputs if inputs is None else inputs
        return self.emit_all(step.op, inputs, step.outputs, step.attrs, step.functions)


Match = Callable[[Rewriter, Step], Sequence[Temp] | None]


@dataclass(frozen=True)
class Pattern:
    """A rewrite of the steps whose op is in `roots`.

    Attributes:
        is_for_speed: The program is right without it, so a use of it that fails is skipped.
    """

    match: Match
    roots: tuple[AnyOp, ...]
    is_for_speed: bool


def pattern(*roots: AnyOp, is_for_speed: bool = False) -> Callable[[Match], Pattern]:
    """Turn a function into a `Pattern` for steps of these ops. With none, it is offered all."""
    return lambda match: Pattern(match, roots, is_for_speed)


def rewrite(main: Function, *patterns: Pattern) -> Function:
    """Apply `patterns` to `main` and all below it. For each step, the first that matches wins."""
    by_op: dict[AnyOp, list[Pattern]] = {}
    rewritten: dict[Function, Function] = {}
    for function in callees_first(main):
        rewriter, changed = Rewriter(function), False
        for step in function.steps:
            inputs, callees = (
                rewriter.current(step.inputs),
                tuple(map(rewritten.__getitem__, step.functions)),
            )
            if inputs != step.inputs or callees != step.functions:
                step, changed = replace(step, inputs=inputs, functions=callees), True
            if step.op not in by_op:
                by_op[step.op] = [p for p in patterns if not p.roots or step.op in p.roots]
            rewriter.node = step.node
            matches = (_try(candidate, rewriter, step) for candidate in by_op[step.op])
            outputs = next((found for found in matches if found is not None), None)
            if outputs is None:
                rewriter.append(step)
            else:
                rewriter.substitute(step.outputs, outputs)
                changed = True
        results = rewriter.current(function.results)
        new = rewriter.finish(function.name, function.params, results) if changed else function
        rewritten[function] = new
    return rewritten[main]


def _try(candidate: Pattern, rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """What a pattern emitted before it gave up is dead, so nothing has to be undone."""
    name = candidate.match.__name__.lstrip("_")

    def match() -> Sequence[Temp] | None:
        try:
            return candidate.match(rewriter, step)
        except NoMatch as reason:
            _log.debug(f"`{name}` does not apply to {step.node}: {reason}")
            return None

    return fallback.attempt(name, match) if candidate.is_for_speed else match()
