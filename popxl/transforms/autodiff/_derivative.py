"""A gradient graph, and how it is wired to its forward graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from popxl.core.builtins import CALL
from popxl.core.ir import Body, Value
from popxl.errors import PopartError
from popxl.transforms.autodiff._builder import BodyBuilder


class Connection(NamedTuple):
    """What an input of a gradient graph takes: a forward value, or the gradient of one."""

    value: Value
    is_gradient: bool


@dataclass(frozen=True, eq=False)
class Derivative:
    """`graph` takes `inputs` and returns the gradients of `required`, all values of `forward`."""

    forward: Body
    graph: Body
    inputs: Sequence[Connection]
    required: Sequence[Value]

    @cached_property
    def provided(self) -> list[Value]:
        """The forward values whose gradients it takes."""
        return [value for value, is_gradient in self.inputs if is_gradient]

    @cached_property
    def saved(self) -> list[Value]:
        """The forward values that it takes."""
        return [value for value, is_gradient in self.inputs if not is_gradient]

    def call(
        self, builder: BodyBuilder, grads: Mapping[int, Value], saved: Mapping[Value, Value]
    ) -> dict[int, Value]:
        """Append a call, to turn gradients of the forward outputs into those of its inputs.

        Both are keyed by position. An output that has no gradient gets zeros.
        """
        sums: dict[Value, Value] = {}
        for position, grad in grads.items():
            builder.accumulate(sums, self.forward.outputs[position], grad)

        def gradient(value: Value) -> Value:
            # Each gradient is passed once, because a graph that takes it twice adds the two.
            return sums.pop(value) if value in sums else builder.zeros(value.spec)

        operands = [gradient(v) if is_gradient else saved[v] for v, is_gradient in self.inputs]
        results = builder.add_site(CALL, (self.graph,), operands)
        found = dict(zip(self.required, results, strict=False))
        return {i: found[value] for i, value in enumerate(self.forward.inputs) if value in found}

    def check_wiring(self) -> None:
        """Raise unless a call of the forward graph can feed `graph`, which users make and edit."""
        problem = f"The gradient of {self.forward} that was supplied, {self.graph},"
        inputs, outputs = self.graph.inputs, self.graph.outputs[: len(self.required)]
        if len(inputs) != len(self.inputs) or len(outputs) != len(self.required):
            raise PopartError(
                f"{problem} has {len(inputs)} inputs and {len(self.graph.outputs)} outputs, but "
                f"its info describes {len(self.inputs)} and {len(self.required)}. Supply a "
                "gradient graph that has not gained inputs or lost outputs."
            )
        connected = [*(value for value, _ in self.inputs), *self.required]
        for ours, theirs in zip(inputs + outputs, connected, strict=True):
            if ours.shape != theirs.shape or ours.dtype is not theirs.dtype:
                raise PopartError(f"{problem} connects its {ours} to {theirs}, of another type.")
        visible = {*self.forward.inputs, *self.forward.outputs}
        for value in self.saved:
            if value not in visible:
                raise PopartError(
                    f"{problem} takes {value}, which is neither an input nor an output there. "
                    "Make it one with `popxl.graph_output`."
                )
