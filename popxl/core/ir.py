"""The IR: a `Program` holds `Body`s, a body holds `Node`s, and nodes connect `Value`s.

A value names storage, not a number: an in-place node overwrites it, and a view shares it. Nodes
run in the order in which they were added. Each object keeps the public `handle` that wraps it.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes
from popxl.core.host_copy import HostCopy
from popxl.core.op import Op, Shape, Spec, display_name
from popxl.core.options import SessionOptions
from popxl.replica_grouping import Assignment


class Kind(enum.Enum):
    """Where a value's content comes from."""

    RESULT = enum.auto()
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    VARIABLE = enum.auto()
    SHARD = enum.auto()  # The piece of a sharded variable that lives on a replica.
    STREAM = enum.auto()  # A placeholder that gives a stream its name and type.


_STATE = (Kind.VARIABLE, Kind.SHARD)


class Mode(enum.Enum):
    """How a node's first result relates to its operands."""

    FRESH = enum.auto()
    IN_PLACE = enum.auto()  # Overwrites the first operand, and is another name for it.
    VIEW = enum.auto()  # Shares elements with the operands, and writes nothing.


class IpuTag(NamedTuple):
    """The IPU and tile set that PopXL would run a node on. It has no effect on values."""

    ipu: int | None = 0
    tile_set: str = "compute"


class Origin(NamedTuple):
    """Where the user's program made a node."""

    file: str
    line: int
    scope: str
    ipu_tag: IpuTag

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor of one body."""

    body: Body
    name: str
    shape: Shape
    dtype: dtypes.dtype
    meta_shape: Shape
    kind: Kind
    producer: Node | None = None
    first_consumer: Node | None = None
    ipu_tag: IpuTag | None = None
    by_ref: bool = False
    data: np.ndarray | None = None  # A constant's content.
    handle: Any = None

    @property
    def id(self) -> str:
        """The name, qualified by the body's."""
        return f"{self.body.name}/{self.name}" if self.body.name else self.name

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_state(self) -> bool:
        """Whether it is a variable or a shard of one."""
        return self.kind in _STATE

    @property
    def is_updatable(self) -> bool:
        """Whether it is a variable, a shard of one, or an input by reference."""
        return self.is_state or self.by_ref

    @property
    def spec(self) -> Spec:
        """The type."""
        return Spec(self.shape, self.dtype, self.meta_shape)

    def __repr__(self) -> str:
        return f"'{self.name}' ({self.dtype.name}, shape {self.shape})"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an op. A node with `callees` is a site: a call, a loop or a conditional."""

    op: Op
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    origin: Origin
    mode: Mode = Mode.FRESH
    outputs: tuple[Value, ...] = ()
    callees: tuple[Body, ...] = ()
    returned: tuple[tuple[Value, ...], ...] = ()  # Each callee's outputs, as `outputs` has them.
    by_ref: frozenset[int] = frozenset()  # The inputs of a site that are written back.
    after: Sequence[Node] = ()  # What `in_sequence` orders before this node.
    merged_into: Node | None = None  # The last transfer of this one's `merge_exchange` group.

    @property
    def name(self) -> str:
        """The name of the public function that made this node."""
        aliases = self.mode is not Mode.FRESH and not self.op.is_var_update
        return display_name(self.op, self.attrs) + ("_" if aliases else "")

    @property
    def written(self) -> tuple[Value, ...]:
        """The operands that this node may overwrite."""
        if self.mode is Mode.IN_PLACE:
            return self.inputs[:1]
        if self.op.updates is not None:
            return (self.inputs[self.op.updates],)
        return tuple(dict.fromkeys(self.inputs[i] for i in sorted(self.by_ref)))

    @property
    def carried(self) -> int:
        """How many of a loop's first outputs become its first inputs in the next iteration."""
        return self.attrs.get("carried", len(self.outputs))

    @property
    def scanned(self) -> range:
        """The positions of the operands of which each iteration of a loop gets one row."""
        return range(self.carried, self.carried + self.attrs.get("stacks", 0))

    def arguments(self, callee: int) -> tuple[Value, ...]:
        """Return the operands that a site binds to the inputs of one of its callees."""
        if len(self.callees) == 1:
            return self.inputs
        split = 1 + self.attrs["then_inputs"]
        return self.inputs[split:] if callee else self.inputs[1:split]

    def references(self, callee: int) -> list[int]:
        """Return the positions, among `arguments(callee)`, of those passed by reference."""
        if len(self.callees) == 1:
            return sorted(self.by_ref)
        first = 1 + self.attrs["then_inputs"] if callee else 1
        return [i for i in range(len(self.arguments(callee))) if first + i in self.by_ref]

    def __repr__(self) -> str:
        return f"`{self.name}` at {self.origin}"


class SequenceTail:
    """The end of a body's `in_sequence` chain: the nodes that a new one is ordered after."""

    def __init__(self) -> None:
        self._last: Sequence[Node] = ()
        self._unordered: list[Node] = []

    def append(self, node: Node, ordered: bool) -> None:
        """Order `node` after the chain. Consecutive nodes that are not `ordered` form one link."""
        if ordered:
            node.after = self._unordered or self._last
            self._last, self._unordered = (node,), []
        else:
            node.after = self._last
            self._unordered.append(node)

    def replace(self, old: set[Node], new: Node) -> None:
        """Let `new` stand for the nodes in `old`."""
        self._last, self._unordered = (
            list(dict.fromkeys(new if node in old else node for node in nodes))
            for nodes in (self._last, self._unordered)
        )


@dataclass(eq=False, repr=False)
class Body:
    """A graph. It stays open to edits until a Session is made, and its sites follow.

    A *root* is a body that a Session runs: the main graph or an entry point. The variables belong
    to the main graph, and every root can use them.

    Attributes:
        parameters: The nest of inputs that each parameter of the graph's function was given.
        keywords: The same, by the keywords that a site may use.
        made_from: The input that each example argument became, if it is passed by reference.
        captures: What stands for each value of another graph. See `_build/closures.py`.
        enclosing: While a closure is built, the graphs that are open around it.
        is_recomputed: Its gradient runs it again, instead of saving what it computed.
    """

    program: Program
    name: str
    is_root: bool = False
    transfers: int = 1  # How many times a run of this root may use each stream.
    is_lazy: bool = False  # Whether this root is compiled at its first use.
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    sites: list[tuple[Body, Node]] = field(default_factory=list)  # Each caller, and its site.
    callees: dict[Body, Node] = field(default_factory=dict)  # What it runs, and the first site.
    hooks: dict[int, Callable[[Node], None]] = field(default_factory=dict)
    sequence: SequenceTail | None = None  # Set while an `in_sequence` block adds to this body.
    differentiable_as_callee: bool = True
    saved_outputs: frozenset[Value] = frozenset()  # The outputs that autodiff appended.
    parameters: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)
    made_from: dict[Value, Value] = field(default_factory=dict)
    captures: dict[Value, Value] = field(default_factory=dict)
    enclosing: tuple[Body, ...] | None = None
    is_recomputed: bool = False
    handle: Any = None

    @property
    def is_replaced(self) -> bool:
        """Whether this was an entry point, and its name has been given to a new one."""
        return self.is_root and self.program.bodies.get(self.name) is not self

    def can_use(self, value: Value) -> bool:
        """Whether `value` may be an operand here."""
        return value.body is self or (
            self.is_root and value.kind in _STATE and value.body is self.program.main
        )

    def closes_over(self, value: Value) -> bool:
        """Whether this is a closure under construction, and `value` is one that it may capture."""
        if self.enclosing is None or value.body.program is not self.program:
            return False
        return value.body.is_root or value.body in self.enclosing

    def capture(self, value: Value) -> Value:
        """Return what stands for a value of another graph: a copy of a constant, or an input."""
        if value not in self.captures:
            if value.data is not None:
                self.captures[value] = self.add_constant(value.name, value.data)
            else:
                self.captures[value] = self.made_from.get(value) or self.add_input(
                    value.name, value
                )
        return self.captures[value]

    def borrowed(self) -> list[Value]:
        """Return the variables that this body uses, if it is an entry point."""
        operands = (value for node in self.nodes for value in node.inputs)
        return [v for v in dict.fromkeys(operands) if v.body is not self and self.can_use(v)]

    def add_value(self, name: str, spec: Spec | Value, kind: Kind) -> Value:
        """Add a value. A name that is taken gets a suffix."""
        unique = name
        while unique in self.values:
            unique = f"{name}__t{next(self.program.clashes)}"
        value = self.values[unique] = Value(
            self, unique, spec.shape, spec.dtype, spec.meta_shape, kind
        )
        return value

    def add_input(self, name: str, spec: Spec | Value, by_ref: bool = False) -> Value:
        """Append an input."""
        value = self.add_value(name, spec, Kind.INPUT)
        value.by_ref = by_ref
        self.inputs.append(value)
        return value

    def add_constant(self, name: str, data: np.ndarray) -> Value:
        """Add a constant that owns `data`."""
        value = self.add_value(
            name, Spec(data.shape, dtypes.dtype.as_dtype(data.dtype)), Kind.CONSTANT
        )
        value.data = data
        return value

    def add_node(self, node: Node) -> Node:
        """Append `node`. Its results follow, through `add_result`."""
        self.nodes.append(node)
        for value in node.inputs:
            if value.first_consumer is None:
                value.first_consumer = node
        for callee in node.callees:
            callee.sites.append((self, node))
            self.callees.setdefault(callee, node)
        return node

    def add_result(self, node: Node, name: str, spec: Spec | Value) -> Value:
        """Give `node` one more result."""
        value = self.add_value(name, spec, Kind.RESULT)
        value.producer, value.ipu_tag = node, node.origin.ipu_tag
        node.outputs += (value,)
        return value

    def __repr__(self) -> str:
        if not self.name:
            return "the main graph"
        return f"{'entry point' if self.is_root else 'graph'} '{self.name}'"


@dataclass(eq=False)
class Buffer:
    """A remote buffer: on each replica, `entries` slots of one type."""

    id: int
    shape: Shape
    dtype: dtypes.dtype
    entries: int
    meta_shape: Shape = ()
    shards: int | None = None  # Known only if `replica_sharded_buffer` made it.


class Slot(NamedTuple):
    """One entry of a remote buffer."""

    buffer: Buffer
    offset: int


@dataclass(eq=False)
class Weight:
    """A variable: the value that names it, its data on the host, and where replicas keep it."""

    value: Value
    host_copy: HostCopy
    location: Value | Slot
    assignment: Assignment | None  # None is one group, however many replicas there turn out to be.
    all_replicas: bool
    pieces: tuple[int, ...] | None = None  # If it is sharded, the shard of each replica.
    widens: dtypes.dtype | None = None  # A narrower type that checkpoints may hold it in.

    @property
    def host(self) -> np.ndarray:
        """The array of the host copy."""
        return self.host_copy.array


class Program:
    """All that an Ir holds."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.options = SessionOptions()
        self.main = Body(self, "", is_root=True)
        self.bodies = {"": self.main}
        self.roots: dict[str | None, Body] = {None: self.main}  # By the name of the entry point.
        self.weights: dict[Value, Weight] = {}
        self.buffers: list[Buffer] = []
        self.streams: dict[Value, Any] = {}  # Each placeholder, and the handle of its stream.
        self.closures: dict[object, Any] = {}  # What `popxl.function` has built, by signature.
        self.has_session = False
        self.has_ipu_tags = False  # Whether any node is off the default IPU or tile set.
        self.clashes: Iterator[int] = itertools.count()
        self.subgraph_numbers: Iterator[int] = itertools.count()

    @property
    def replicas(self) -> int:
        """The number of replicas over all processes."""
        if self.options.enableDistributedReplicatedGraphs:
            return self.options.globalReplicationFactor
        return self.local_replicas

    @property
    def local_replicas(self) -> int:
        """The number of replicas in this process."""
        return self.options.replicatedGraphCount

    def add_body(self, name: str) -> Body:
        """Add an empty body. A name that is taken gets a counter."""
        candidates = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(1)))
        unique = next(candidate for candidate in candidates if candidate not in self.bodies)
        body = self.bodies[unique] = Body(self, unique)
        return body

    def __repr__(self) -> str:
        return f"Ir[id={self.handle.id}]"
