"""What XLA made of a program: its instructions, and where their results lie in memory.

XLA gives both as protocol buffers. The few fields that are needed are read here by their numbers,
which never change, so that popxl does not depend on the protobuf package.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from popxl._base.jax_internals import optimised_program

_FIXED_64, _DELIMITED, _FIXED_32 = 1, 2, 5


@dataclass(eq=False)
class Instruction:
    """One instruction of the optimised program.

    Attributes:
        path: The JAX name scopes around what it came from. XLA's own additions have none.
        elements: The size of its result, or 0 for a tuple.
        callees: The instructions of the computations that it runs, as a fusion or a loop does.
        temporaries: The addresses of its results within a run's temporary memory.
    """

    name: str
    opcode: str
    path: str
    elements: int
    operands: list["Instruction"] = field(default_factory=list)
    callees: list["Instruction"] = field(default_factory=list)
    temporaries: list[range] = field(default_factory=list)


def instructions_of(compiled: jax.stages.Compiled) -> list[Instruction]:
    """Return the instructions of every computation, each after its operands."""
    module, assignment = map(_Message, optimised_program(compiled))
    by_id: dict[int, Instruction] = {}
    computations: dict[int, list[Instruction]] = {}
    for computation in module.messages(3):  # They come callees first.
        own: dict[int, Instruction] = {}
        for message in computation.messages(2):
            instruction = own[message.number(35)] = _instruction(message)
            instruction.operands = [own[i] for i in message.numbers(36) if i in own]
            instruction.callees = [each for i in message.numbers(38) for each in computations[i]]
        computations[computation.number(5)] = list(own.values())
        by_id |= own
    for instruction_id, addresses in _temporaries(assignment, list(by_id)):
        by_id[instruction_id].temporaries.append(addresses)
    return [instruction for each in computations.values() for instruction in each]


def _instruction(message: "_Message") -> Instruction:
    shape, path = message.message(3), message.message(7).text(2)
    elements = 0 if shape.messages(4) else math.prod(shape.numbers(3))
    return Instruction(message.text(1), message.text(2), path, elements)


def _temporaries(assignment: "_Message", order: list[int]) -> Iterator[tuple[int, range]]:
    """Yield the instruction and addresses of each buffer, as if all were in one allocation."""
    makers = {buffer.number(1): buffer.message(3).number(4) for buffer in assignment.messages(1)}
    positions = {instruction_id: i for i, instruction_id in enumerate(order)}
    is_thread_local, is_parameter, is_result, is_constant, base = 3, 5, 7, 12, 0
    for allocation in assignment.messages(3):
        if any(map(allocation.number, (is_thread_local, is_parameter, is_constant))):
            continue
        parts = sorted(allocation.messages(9), key=lambda part: positions[makers[part.number(1)]])
        # Until a result is written, its memory holds temporaries too.
        for part in parts[:-1] if allocation.number(is_result) else parts:
            start = base + part.number(2)
            yield makers[part.number(1)], range(start, start + part.number(3))
        base += allocation.number(2)


class _Message:
    """A protocol buffer, with its fields by number. One that is absent is zero or empty."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        position = 0
        while position < len(data):
            tag, position = _varint(data, position)
            number, kind = divmod(tag, 8)
            if kind in (_FIXED_32, _FIXED_64):
                position += 4 if kind == _FIXED_32 else 8
                continue
            value, position = _varint(data, position)
            if kind == _DELIMITED:
                self._fields[number].append(data[position : position + value])
                position += value
            else:
                self._fields[number].append(value)

    def number(self, field: int) -> int:
        return self._fields[field][-1] if self._fields[field] else 0

    def numbers(self, field: int) -> list[int]:
        packed, position, numbers = b"".join(self._fields[field]), 0, []
        while position < len(packed):
            number, position = _varint(packed, position)
            numbers.append(number)
        return numbers

    def text(self, field: int) -> str:
        return b"".join(self._fields[field]).decode(errors="replace")

    def message(self, field: int) -> "_Message":
        return _Message(b"".join(self._fields[field]))

    def messages(self, field: int) -> list["_Message"]:
        return [_Message(data) for data in self._fields[field]]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    number = shift = 0
    while data[position] >= 0x80:
        number |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return number | data[position] << shift, position + 1
