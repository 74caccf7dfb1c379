"""A program as plain data. `interpreter` gives it a meaning, and `builder` makes an Ir of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Statement(NamedTuple):
    """Tensors are numbered within their graph: its inputs, then each statement's results."""

    op: str
    operands: tuple[int, ...]
    attrs: dict


@dataclass(eq=False, repr=False)
class Graph:
    name: str
    inputs: list[Type]
    by_ref: set[int] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    output_types: list[Type] = field(default_factory=list)
    agreeing: tuple[int, ...] | None = None  # A grouping whose members must run it together.

    def __repr__(self):
        return self.name


@dataclass(eq=False)
class Variable:
    """`data` has a row for each group. A variable with `shards` is split over that many."""

    type: Type
    groups: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    shards: int | None

    @property
    def held(self):
        """The type of what one replica holds."""
        if self.shards is None:
            return self.type
        return Type((-(-self.data[0].size // self.shards),), self.type.dtype)


@dataclass(eq=False)
class Program:
    """The variables are the main graph's inputs. Every entry of a buffer is a variable too."""

    replicas: int
    variables: list[Variable] = field(default_factory=list)
    buffers: list[list[Variable]] = field(default_factory=list)
    inputs: list[Type] = field(default_factory=list)
    outputs: list[Type] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)  # Callees first, so the main graph is last.
    transfers: int = 1
    runs: list[list[np.ndarray]] = field(default_factory=list)  # (transfers, replicas, *shape)

    @property
    def weights(self):
        return [*self.variables, *(entry for buffer in self.buffers for entry in buffer)]

    def __repr__(self):
        lines = [f"{self.replicas} replicas, {self.transfers} transfers", *map(str, self.weights)]
        for graph in self.graphs:
            lines.append(f"{graph}{graph.inputs}, by reference {graph.by_ref} -> {graph.outputs}")
            lines += [f"    {op}{operands} {attrs}" for op, operands, attrs in graph.statements]
        return "\n".join(lines)
