"""The public description of a gradient graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from popxl.core.builtins import CALL
from popxl.core.ir import Body, Node, Value
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo
from popxl.tensor import Tensor, value_in
from popxl.transforms.autodiff._derivative import Connection, Derivative


class ExpectedConnectionType(enum.Enum):
    """Whether a connection carries a forward tensor or its gradient."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    """What one input or output of a gradient graph stands for. It compares by identity."""

    _connection: Connection

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed directly. Use `autodiff`.")

    @classmethod
    def _of(cls, connection: Connection) -> ExpectedConnection:
        self = object.__new__(cls)
        self._connection = connection
        return self

    @property
    def connection_type(self) -> ExpectedConnectionType:
        """`Fwd` for the value of `fwd_tensor`, and `FwdGrad` for its gradient."""
        kinds = ExpectedConnectionType
        return kinds.FwdGrad if self._connection.is_gradient else kinds.Fwd

    @property
    def fwd_tensor(self) -> Tensor:
        """A tensor of the forward graph."""
        return Tensor._of(self._connection.value)

    def __repr__(self) -> str:
        return f"ExpectedConnection({self.connection_type.name}, {self.fwd_tensor.id})"


class GradGraphInfo:
    """A gradient graph and how to call it. Later edits to the graph leave this as it is."""

    _derivative: Derivative
    _inputs: tuple[ExpectedConnection, ...]
    _outputs: tuple[ExpectedConnection, ...]

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed directly. Use `autodiff`.")

    @classmethod
    def _of(cls, derivative: Derivative) -> GradGraphInfo:
        self = object.__new__(cls)
        self._derivative = derivative
        self._inputs = tuple(map(ExpectedConnection._of, derivative.inputs))
        self._outputs = tuple(
            ExpectedConnection._of(Connection(value, True)) for value in derivative.required
        )
        return self

    @classmethod
    def _from_connections(
        cls,
        forward_graph: Graph,
        graph: Graph,
        inputs: Iterable[tuple[Tensor, ExpectedConnectionType]],
        outputs: Iterable[Tensor],
    ) -> GradGraphInfo:
        """Describe a gradient graph that was written by hand, in tensors of `forward_graph`."""
        body = forward_graph._body
        connections = [
            Connection(value_in(body, "inputs", t), kind is ExpectedConnectionType.FwdGrad)
            for t, kind in inputs
        ]
        required = [value_in(body, "outputs", t) for t in outputs]
        return cls._of(Derivative(body, graph._body, connections, required))

    @property
    def graph(self) -> Graph:
        """The gradient graph."""
        return Graph._of(self._derivative.graph)

    @property
    def forward_graph(self) -> Graph:
        """The graph that was differentiated."""
        return Graph._of(self._derivative.forward)

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        """What each input of `graph` takes: the provided gradients, then the saved tensors."""
        return self._inputs

    _expected_inputs = expected_inputs

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        """Which gradient each output of `graph` is."""
        return self._outputs

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The `fwd_tensor` of each of `expected_inputs`."""
        return tuple(connection.fwd_tensor for connection in self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The `fwd_tensor` of each of `expected_outputs`."""
        return tuple(connection.fwd_tensor for connection in self._outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Return the saved tensors of a call of `forward_graph`, as an `inputs_dict` for `graph`.

        They are the parent's own tensors, so the gradient sees any write made since that call.
        """
        in_parent = self._in_parent(fwd_call_info, self._derivative.saved)
        return {
            key: in_parent[value]
            for key, (value, is_gradient) in zip(
                self.graph.inputs, self._derivative.inputs, strict=False
            )
            if not is_gradient
        }

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Map each required tensor of `forward_graph` to its gradient from a call of `graph`."""
        _call_of(self._derivative.graph, grad_call_info, "grad_call_info")
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Like `fwd_graph_ins_to_grad_parent_outs`, but keyed by the tensors of a forward call.

        A tensor that was passed to several inputs gets the last of their gradients, not the sum.
        """
        in_parent = self._in_parent(fwd_call_info, self._derivative.required)
        grads = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {in_parent[t._value]: grad for t, grad in grads.items()}

    def _in_parent(self, info: CallSiteInfo, values: Iterable[Value]) -> dict[Value, Tensor]:
        """Apply `graph_to_parent` to many values, without a search for each."""
        body = self._derivative.forward
        site = _call_of(body, info, "fwd_call_info")
        found: dict[Value, Value] = {}
        for inner, outer in (body.inputs, site.inputs), (body.outputs, site.outputs):
            for value, in_parent in zip(inner, outer, strict=False):
                found.setdefault(value, in_parent)
        return {
            value: Tensor._of(found[value])
            if value in found
            else info.graph_to_parent(Tensor._of(value))
            for value in values
        }

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[\n  graph={self.graph},\n  expected_inputs={self._inputs},\n"
            f"  expected_outputs={self._outputs}\n]"
        )


def _call_of(body: Body, info: CallSiteInfo, name: str) -> Node:
    if isinstance(info, CallSiteInfo) and info._site.op is CALL and info._site.callees == (body,):
        return info._site
    raise TypeError(
        f"`{name}` must be what `ops.call_with_info` returned for {body}, but is {info!r}."
    )
