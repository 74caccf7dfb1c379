"""Which tensors hold data that no op of the run has made: variables, and what is loaded.

The floating-point checks report every NaN that an op makes, so any other came from one of these.
"""

from collections.abc import Mapping, Sequence

from popxl.core.aliasing import Aliases
from popxl.core.builtins import HOST_LOAD, REMOTE_LOAD
from popxl.core.ir import Body, Kind, Node, Slot, Value


class Sources:
    """Follows such data into the graphs that one root runs. `bodies` come callees first."""

    def __init__(self, bodies: Sequence[Body], aliases: Mapping[Body, Aliases]) -> None:
        self._aliases = aliases
        self._loads: dict[Value, Node] = {}
        self._inputs: set[Value] = set()
        for body in reversed(bodies):
            for node in body.nodes:
                if node.op is HOST_LOAD or node.op is REMOTE_LOAD:
                    self._loads.update(dict.fromkeys(aliases[body].roots(node.outputs[0]), node))
                for k, callee in enumerate(node.callees):
                    pairs = zip(callee.inputs, node.arguments(k), strict=True)
                    self._inputs.update(inner for inner, outer in pairs if self.of(body, outer))

    def of(self, body: Body, value: Value) -> list[Value]:
        """Return the storage behind `value` that may hold such data."""
        return [
            root
            for root in self._aliases[body].roots(value)
            if root.kind in (Kind.VARIABLE, Kind.SHARD)
            or root in self._loads
            or root in self._inputs
        ]

    def describe(self, body: Body, value: Value, sites: Sequence[Node]) -> str:
        """Say where `value` came from, when `sites` led to `body`, the outermost first."""
        return " or ".join(self._describe_root(root, sites) for root in self.of(body, value))

    def _describe_root(self, root: Value, sites: Sequence[Node]) -> str:
        if load := self._loads.get(root):
            return _describe_load(load)
        if root.kind is not Kind.INPUT:
            return f"the variable '{root.name}'"
        body, (*outer, site) = root.body, sites
        caller = next(parent for parent, each in body.sites if each is site)
        argument = site.arguments(site.callees.index(body))[body.inputs.index(root)]
        return self.describe(caller, argument, outer) or f"'{argument.id}'"


def _describe_load(load: Node) -> str:
    if load.op is HOST_LOAD:
        return f"the input stream '{load.attrs['stream'].name}'"
    buffer, weights = load.attrs["buffer"], load.outputs[0].body.program.weights.values()
    names = [
        w.value.name
        for w in weights
        if isinstance(w.location, Slot) and w.location.buffer is buffer
    ]
    return f"remote buffer {buffer.id}" + f", which holds {names}" * bool(names)
