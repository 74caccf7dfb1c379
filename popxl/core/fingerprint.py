"""A digest of what a program computes, equal across processes. Variable values are not in it."""

import hashlib
from collections.abc import Iterable

from popxl.core.call_graph import callees_first
from popxl.core.ir import Kind, Program, Slot, Value
from popxl.core.op import Op, ops_in
from popxl.core.op_digest import op_digest


def fingerprint(program: Program) -> bytes:
    """Return the digest of the reachable graphs, the state's layout and the options in effect."""
    options = program.options
    digest = hashlib.sha256()

    def add(*facts: object) -> None:
        # A repr tells 1 from 1.0 and True, and 0.0 from -0.0, which equality does not.
        digest.update(repr(facts).encode(errors="backslashreplace"))

    add(program.replicas, program.transfers, options.throwIfLog2ScaleTensorNotInRange)
    add(options.groupNormStridedChannelGrouping, options.enableStochasticRounding)
    add(sorted(options.engineOptions.items()))
    for weight in program.weights.values():
        home = weight.home
        add(weight.value, weight.assignment, weight.pieces, home if isinstance(home, Slot) else "")
    ops: dict[Op, None] = {}
    for body in callees_first(program.main):
        add(body.name, _names(body.inputs), _names(body.outputs))
        add(
            [
                (v.name, v.shape, v.dtype.name, v.meta_shape, v.kind.value)
                for v in body.values.values()
            ]
        )
        for value in body.values.values():
            if value.kind is Kind.CONSTANT and value.data is not None:
                digest.update(value.data.reshape(-1).view("u1").data)
        for node in body.nodes:
            add(node.op, node.mode.value, _names(node.inputs), _names(node.outputs), node.attrs)
            ops[node.op] = None
            ops.update(dict.fromkeys(ops_in(node.attrs)))
            if node.callees:
                add(node.callees, sorted(node.by_ref))
    add([op_digest(op) for op in ops])
    return digest.digest()


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values]
