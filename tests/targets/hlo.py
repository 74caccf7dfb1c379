"""Reading optimised HLO: its instructions, the kernels that a run starts, and what those move."""

import functools
import math
import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
# These start nothing on the device. An asynchronous operation counts where it starts.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    r"|partition-id|replica-id|.*-done"
)
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclass(eq=False)
class Instruction:
    """One line. `type` is as printed, such as `f32[8,4]{1,0}`."""

    name: str
    type: str
    opcode: str
    operands: list["Instruction"]
    called: list[list["Instruction"]]
    text: str

    @property
    def arrays(self):
        """The dtype and the number of elements of each array in its result."""
        found = _ARRAY.findall(self.type)
        return [(dtype, math.prod(map(int, re.findall(r"\d+", dims)))) for dtype, dims in found]

    @property
    def elements(self):
        """Those of its largest array."""
        return max((count for _, count in self.arrays), default=0)

    @property
    def nbytes(self):
        """The size of its result, without the scratch space that libraries return last."""
        arrays = self.arrays
        if self.opcode == "custom-call" and arrays[-1][0] in ("s8", "u8"):
            arrays = arrays[:-1]
        return sum(count * _bits(dtype) // 8 for dtype, count in arrays)

    @property
    def is_a_product(self):
        return self.opcode == "dot" or "__cublas" in self.text

    @property
    def is_attention(self):
        return self.opcode == "custom-call" and "fmha" in self.text

    def within(self):
        """Yield itself, and all the instructions that it calls at any depth."""
        yield self
        for computation in self.called:
            for each in computation:
                yield from each.within()


def _bits(dtype):
    return 8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0])


@dataclass
class Compiled:
    """A program after all of XLA's passes. Each computation of `hlo` is in the order of its run."""

    hlo: str
    ptx: str
    thunks: str
    options: dict

    @functools.cached_property
    def computations(self):
        """The instructions of each computation, by its name. That of the entry is None."""
        computations, known = {}, {}
        for line in self.hlo.splitlines():
            if header := _COMPUTATION.match(line):
                current = computations[None if header[1] else header[2]] = []
            elif match := _INSTRUCTION.match(line):
                name, typed, opcode, rest = match.groups()
                inside, after = (re.findall(r"%([\w.-]+)", text) for text in rest.split(")", 1))
                called = [computations[each] for each in after if each in computations]
                known[name] = Instruction(
                    name, typed, opcode, [*map(known.get, inside)], called, line
                )
                current.append(known[name])
        return computations

    def instructions(self, *opcodes):
        """Return the instructions with one of these opcodes, or all, those in fusions included."""
        found = (each for computation in self.computations.values() for each in computation)
        return [each for each in found if not opcodes or each.opcode in opcodes]

    def library_calls(self):
        """Return the instructions that cuBLAS, cuDNN, NCCL or a Triton product carry out."""
        return [
            each
            for each in self.instructions()
            if each.opcode in ("custom-call", "dot", "convolution")
            or each.opcode.startswith(COLLECTIVES)
        ]

    def kernels(self):
        """Return the kernels and copies of one run, in order."""
        return _kernels(self.computations[None])

    def bytes_moved(self):
        """Return the size of the operands and results of all those."""
        return sum(map(_bytes_moved, self.kernels()))


def _bytes_moved(kernel):
    """An array does not count if the kernel only looks up or patches some rows of it."""
    parts = ("gather", "dynamic-slice", "scatter", "dynamic-update-slice")
    wholes = [x.operands[0].elements for x in kernel.within() if x.opcode in parts]
    arrays = (x for x in (kernel, *kernel.operands) if "S(5)" not in x.type)
    return sum(x.nbytes for x in arrays if x.elements not in wholes)


def _kernels(computation):
    """A loop counts for each of its turns. Of a branch, the side with the fewest kernels counts."""
    found = []
    for each in computation:
        if each.opcode == "conditional":
            found += min(map(_kernels, each.called), key=len)
        elif each.opcode == "while":
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.text)
            found += _kernels(each.called[1]) * (int(turns[1]) if turns else 1)
        elif each.opcode == "call":
            found += _kernels(each.called[0])
        elif not _FREE.fullmatch(each.opcode):
            found.append(each)
    return found
