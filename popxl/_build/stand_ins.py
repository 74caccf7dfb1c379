"""Stand-ins for the objects of Graphcore's C++ core that programs reach for.

Each is a thin view of the IR, under PopART's member names, and refuses every other member. Where
PopART has a tensor object, these hand out the `Value`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from popxl._base.log import Logger
from popxl._base.refusals import USE_CUSTOM_OP, StandIn
from popxl.core.display.listing import list_program
from popxl.core.ir import Body, Node, Program, Value
from popxl.core.options import SessionOptions
from popxl.errors import PopartError
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph

_FIRST_OP_ID = 100

_log = Logger("ir")


class PbIr(StandIn):
    """What programs use of `ir._pb_ir`."""

    _stands_for = "ir._pb_ir"
    _instead = "To see what an Ir holds, use `ir.listing()` or `ir.dot_checkpoint()`."

    def __init__(self, program: Program, graph_of: Callable[[Body], Graph]) -> None:
        self._program, self._graph_of = program, graph_of
        self._op_ids: dict[Node, int] = {}

    def op_id(self, node: Node) -> int:
        """Number a node when it is built or, if a transform made it, when first asked."""
        return self._op_ids.setdefault(node, _FIRST_OP_ID + len(self._op_ids))

    def getSessionOptions(self) -> SessionOptions:
        """Return the Ir's options, always as the same object."""
        return self._program.options

    def getAllGraphs(self) -> list[PbGraph]:
        """Return the `_pb_graph` of every graph, starting with the main one."""
        return [self._graph_of(body)._pb_graph for body in self._program.bodies.values()]

    def logIr(self) -> None:
        """Log the listing at level DEBUG."""
        _log.debug(f"Logging the IR:\n{list_program(self._program)}")

    def setPatterns(self, patterns: object) -> None:
        """Do nothing: a Session simplifies every program in the same way."""

    def applyPreAliasPatterns(self, graph: PbGraph) -> None:
        """Do nothing: a Session simplifies its own copy of the graph."""


class PbGraph(StandIn):
    """What programs use of `graph._pb_graph`."""

    _stands_for = "graph._pb_graph"
    _instead = f"To see the ops, use `graph.listing()`. {USE_CUSTOM_OP}"

    def __init__(self, body: Body) -> None:
        self._body = body
        self._reserved: dict[str, str] = {}  # The name behind each id that no result has taken yet.

    def getOps(self) -> list[Op]:
        """Return this graph's own ops, in the order in which they were made."""
        return list(map(Op._of, self._body.nodes))

    getOpSchedule = getOps

    def setCanBeRecursivelyAutodiffed(self, value: bool) -> None:
        """Say whether `autodiff` of a caller may differentiate this graph unasked."""
        self._body.differentiable_as_callee = bool(value)

    def reserve_id(self, name: str) -> str:
        """Return an id that no tensor has, for a result of `add_op`."""
        body, prefix = self._body, self._body.name and f"{self._body.name}/"
        suffixed = (f"{name}__t{number}" for number in body.program.clashes)
        free = next(
            candidate
            for candidate in itertools.chain([name], suffixed)
            if candidate not in body.values and prefix + candidate not in self._reserved
        )
        self._reserved[prefix + free] = free
        return prefix + free

    def add_op(
        self,
        function: Callable[..., Tensor | Sequence[Tensor]],
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
    ) -> Op:
        """Do what the factory of a C++ op does. `function` adds one op, which takes the ids."""
        graph, before = self._body.handle, len(self._body.nodes)
        with graph:
            function(*(graph.get_tensor(inputs[i]) for i in sorted(inputs)))
        added = self._body.nodes[before:]
        if len(added) != 1 or not set(outputs) <= set(range(len(added[0].outputs))):
            raise PopartError(
                f"The stand-in for a C++ op must add one op that has the outputs {list(outputs)}, "
                f"but it added {added}. {USE_CUSTOM_OP}"
            )
        values = self._body.values
        for i, tensor_id in outputs.items():
            name, result = self._reserved.pop(tensor_id, None), added[0].outputs[i]
            if name is not None and name not in values:
                values[name], result.name = values.pop(result.name), name
        return Op._of(added[0])


class Op(StandIn):
    """An item of `getOps()`. Programs tell ops apart by their classes."""

    _stands_for = "op"
    _instead = "To see the ops, use `graph.listing()`."

    def __init__(self, node: Node) -> None:
        self._node = node

    @staticmethod
    def _of(node: Node) -> Op:
        return _CLASS_OF.get(node.name, Op)(node)

    def getInputTensors(self) -> list[Value]:
        """Return the operands, in order."""
        return list(self._node.inputs)

    def outTensor(self, index: int) -> Value:
        """Return a result, for `Tensor._from_pb_tensor`."""
        return self._node.outputs[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._node is other._node

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self._node}]"


# The functions whose ops each class covers. As in PopART, in-place forms are not among them.
_COVERED = {
    "AddOp": ["add"],
    "SubtractOp": ["sub"],
    "MulOp": ["mul"],
    "MatMulOp": ["matmul", "matmul_pow2scaled", "matmul_grad"],
    "GatherOp": ["gather"],
    "GeluOp": ["gelu"],
    "GroupNormOp": ["group_norm", "layer_norm"],
    "ReshapeOp": ["reshape"],
    "SplitOp": ["split"],
    "TransposeOp": ["transpose"],
    "AccumulateOp": [
        "accumulate_",
        "accumulate_square_",
        "accumulate_mean_",
        "accumulate_moving_average_",
        "accumulate_moving_average_square_",
    ],
}
OP_CLASSES: dict[str, type[Op]] = {name: type(name, (Op,), {}) for name in _COVERED}
_CLASS_OF = {function: OP_CLASSES[name] for name in _COVERED for function in _COVERED[name]}
