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
from dataclasses import dataclass
from typing import Any

from popxl._base import fallback
from popxl._base.log import Logger
from popxl.ssa.ir import AnyOp, Builder, Function, Step, Temp, callees_first

_log = Logger("pattern")


class NoMatch(Exception):
    """Says why a pattern leaves alone a step that looks like a match."""


class Rewriter(Builder):
    """The new version of a function, up to the step that is being matched.

    Attributes:
        memo: For what patterns work out once in a sweep, such as the steps of a formula.
    """

    def __init__(self, original: Function, memo: dict[Any, Any] | None = None) -> None:
        super().__init__()
        self.original, self.memo = original, {} if memo is None else memo
        self._producers: dict[Temp, Step] = {}
        self._replacements: dict[Temp, Temp] = {}
        self._stand_ins: set[Temp] = set()

    def append(self, step: Step) -> None:
        """Append a step that is already made."""
        self.steps.append(step)
        for temp in step.outputs:
            self._producers[temp] = step

    def producer(self, temp: Temp) -> Step | None:
        """Return the step that makes `temp`, or None for a parameter."""
        return self._producers.get(temp)

    def made_by(self, temp: Temp, *ops: AnyOp | str) -> Step | None:
        """Return the step that makes `temp`, if it has one of these ops."""
        step = self._producers.get(temp)
        return step if step and step.op in ops else None

    def has_one_reader(self, temp: Temp) -> bool:
        """Whether `temp` is of the original function, and only the step at hand will read it."""
        return temp not in self._stand_ins and len(self.original.users.get(temp, ())) == 1

    def current(self, temps: Iterable[Temp]) -> tuple[Temp, ...]:
        """Return what stands for temporaries of the original function by now."""
        return tuple([self._replacements.get(temp, temp) for temp in temps])

    def substitute(self, old: Iterable[Temp], new: Iterable[Temp]) -> None:
        """Let the steps that are still to come read `new` in place of `old`."""
        for before, after in zip(old, new, strict=True):
            self._replacements[before] = after
            self._stand_ins.add(after)

    def copy(self, step: Step, inputs: Iterable[Temp] | None = None) -> tuple[Temp, ...]:
        """Emit `step` again, perhaps on other inputs of the same types, and return its outputs."""
        inputs = step.inputs if inputs is None else inputs
        return self.emit_all(step.op, inputs, step.outputs, step.attrs, step.functions)


Match = Callable[[Rewriter, Step], Sequence[Temp] | None]


@dataclass(frozen=True)
class Pattern:
    """A rewrite of the steps whose op is in `roots`.

    Attributes:
        name: What messages call it.
        is_for_speed: The program is right without it, so a use of it that fails is skipped.
    """

    match: Match
    name: str
    roots: tuple[AnyOp | str, ...]
    is_for_speed: bool


def pattern(*roots: AnyOp | str, is_for_speed: bool = False) -> Callable[[Match], Pattern]:
    """Turn a function into a `Pattern` for steps of these ops. With none, it is offered all."""
    return lambda match: Pattern(match, match.__name__.lstrip("_"), roots, is_for_speed)


def rewrite(
    main: Function,
    *patterns: Pattern,
    skips: Callable[[Step], bool] | None = None,
    known: dict[Any, Any] | None = None,
) -> Function:
    """Apply `patterns` to `main` and all below it, except below the sites that it `skips`.

    For each step, the first that matches wins. The patterns find what is `known` in their `memo`.
    """
    by_op: dict[AnyOp, list[Pattern]] = {}
    rewritten: dict[Function, Function] = {}
    memo = dict(known or {})
    for function in callees_first(main, skips):
        rewriter, changed = Rewriter(function, memo), False
        for step in function.steps:
            inputs = rewriter.current(step.inputs) if changed else step.inputs
            callees = step.functions and tuple([rewritten.get(f, f) for f in step.functions])
            if inputs != step.inputs or callees != step.functions:
                step = Step(step.op, inputs, step.outputs, step.attrs, step.node, callees)
                changed = True
            if step.op not in by_op:
                by_op[step.op] = [p for p in patterns if not p.roots or step.op in p.roots]
            rewriter.node = step.node
            for candidate in by_op[step.op]:
                if (outputs := _try(candidate, rewriter, step)) is not None:
                    rewriter.substitute(step.outputs, outputs)
                    changed = True
                    break
            else:
                rewriter.append(step)
        results = rewriter.current(function.results)
        new = rewriter.finish(function.name, function.params, results) if changed else function
        rewritten[function] = new
    return rewritten[main]


def _try(candidate: Pattern, rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """What a pattern emitted before it gave up is dead, so nothing has to be undone."""
    name = candidate.name

    def match() -> Sequence[Temp] | None:
        try:
            return candidate.match(rewriter, step)
        except NoMatch as reason:
            _log.debug(f"`{name}` does not apply to {step.node}: {reason}")
            return None

    return fallback.attempt(name, match) if candidate.is_for_speed else match()
