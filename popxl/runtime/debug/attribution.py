"""Finding the user's ops behind XLA's kernels.

XLA keeps the JAX name scopes around each instruction. So the program is traced with a number in
the scope of each step, and an instruction's path, like `<3>call/jit(layer)/<8>matmul/dot_general`,
then says which op it is from and through which sites that was reached.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from popxl.core.ir import Node
from popxl.runtime.debug.hlo import Instruction
from popxl.ssa.ir import Function, Step, all_steps, callees_first

_NUMBER = re.compile(r"<(\d+)>")
# The instructions that cost nothing within a kernel.
_FREE = frozenset({"parameter", "constant", "broadcast", "bitcast", "tuple", "get-tuple-element"})


class Source(NamedTuple):
    """One of the user's ops, as it was reached. `scope` has those of its callers in front."""

    op: str
    scope: tuple[str, ...]
    line: str


UNKNOWN = Source("other", (), "(no line)")


class Numbering:
    """A function with numbered steps, and what the numbers stand for."""

    def __init__(self, main: Function) -> None:
        self._nodes: list[tuple[Node, ...]] = []
        self._sources: dict[str, Source | None] = {}
        sites = Counter(function for step in all_steps(main) for function in step.functions)
        order = callees_first(main)
        # A function with only one site may be inlined, so its steps stand for that site too.
        callers: dict[Function, tuple[Node, ...]] = {}
        for function in reversed(order):
            for step in function.steps:
                path = callers.get(function, ()) + ((step.node,) if step.node else ())
                callers |= {callee: path for callee in step.functions if sites[callee] == 1}
        numbered: dict[Function, Function] = {}
        for function in order:
            steps = [
                replace(
                    step,
                    node=self._numbered(step, callers.get(function, ())),
                    functions=tuple(numbered[callee] for callee in step.functions),
                )
                for step in function.steps
            ]
            numbered[function] = Function(function.name, function.params, steps, function.results)
        self.function = numbered[main]

    def _numbered(self, step: Step, callers: tuple[Node, ...]) -> Node | None:
        if step.node is None:
            return None
        self._nodes.append((*callers, step.node))
        return replace(step.node, origin=step.node.origin._replace(scope=f"<{len(self._nodes)}>"))

    def source(self, path: str) -> Source | None:
        """Return the op that an instruction with this path is from."""
        if path not in self._sources:
            # An instruction that XLA made of several has their paths, joined by semicolons.
            numbers = _NUMBER.findall(path.partition(";")[0])
            nodes = [*dict.fromkeys(node for n in numbers for node in self._nodes[int(n) - 1])]
            self._sources[path] = (
                Source(nodes[-1].name, _scope_of(nodes), str(nodes[-1].origin)) if nodes else None
            )
        return self._sources[path]


def _scope_of(nodes: list[Node]) -> tuple[str, ...]:
    """Join the scopes of sites and their op. A graph that was built in its caller's repeats it."""
    joined: list[str] = []
    outer: list[str] = []
    for node in nodes:
        inner = node.origin.scope.split("/")[:-1]
        shared = 0
        while shared < min(len(outer), len(inner)) and outer[shared] == inner[shared]:
            shared += 1
        joined, outer = joined + inner[shared:], inner
    return tuple(joined)


class Attribution:
    """Says whose work each instruction does."""

    def __init__(self, instructions: list[Instruction], numbering: Numbering) -> None:
        self._numbering = numbering
        self._owners = {each: s for each in instructions if (s := self._source(each))}
        for each in instructions:
            if each not in self._owners and (work := self._work(each)):
                self._owners[each] = max(work, key=work.__getitem__)
        # What XLA added, such as a copy, goes to a reader, or else to what it reads or is part of.
        for each in reversed(instructions):
            self._pass_on(each, each.operands)
        for each in instructions:
            for operand in each.operands:
                self._pass_on(operand, [each])
        for each in reversed(instructions):
            self._pass_on(each, each.callees)

    def _source(self, instruction: Instruction) -> Source | None:
        # XLA names a copy of a loop's result after the loop, though it is made for a reader.
        if instruction.opcode in ("copy", "fusion") and instruction.path.endswith("/while"):
            return None
        return self._numbering.source(instruction.path)

    def _pass_on(self, giver: Instruction, takers: list[Instruction]) -> None:
        if giver in self._owners:
            for taker in takers:
                self._owners.setdefault(taker, self._owners[giver])

    def owner(self, instruction: Instruction) -> Source:
        """Return the op that the result of `instruction` belongs to."""
        return self._owners.get(instruction, UNKNOWN)

    def shares(self, kernel: Instruction) -> dict[Source, float]:
        """Split a kernel among the ops that were fused into it, by the elements that they touch."""
        work = self._work(kernel)
        total = work.total()
        return {s: n / total for s, n in work.most_common()} or {self.owner(kernel): 1.0}

    def _work(self, instruction: Instruction) -> Counter[Source]:
        work = Counter[Source]()
        if instruction.opcode in ("fusion", "call", "while", "conditional"):
            for part in instruction.callees:
                work += self._work(part)
        elif instruction.opcode not in _FREE and (s := self._source(instruction)):
            reads_all = instruction.opcode in ("dot", "convolution", "reduce", "reduce-window")
            touched = [instruction, *(instruction.operands if reads_all else ())]
            work[s] = max(1, *(each.elements for each in touched))
        return work
