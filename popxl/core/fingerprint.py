"""A digest of what a root computes, equal across processes. Variable values are not in it.

Graphs, tensors and buffers count by their order of appearance. Their names come from counters of
the whole Ir, so an edit of one entry point would otherwise change the digests of the others.
"""

import hashlib
from collections.abc import Iterable

from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Buffer, Kind, Program, Value
from popxl.core.op import Op, ops_in
from popxl.core.op_digest import op_digest


def fingerprint(
    program: Program, root: Body | None = None, interface: Iterable[object] = ()
) -> bytes:
    """Return the digest of the graphs that `root` reaches, their state and the options in effect.

    Args:
        program: The whole program.
        root: By default, the main graph.
        interface: The state and streams in the order of the executable's arguments and results.
            Two of one type could otherwise swap unnoticed.
    """
    options, root = program.options, root or program.main
    digest = hashlib.sha256()
    numbers: dict[object, int] = {}

    def add(*facts: object) -> None:
        # A repr tells 1 from 1.0 and True, and 0.0 from -0.0, which equality does not.
        digest.update(repr(facts).encode(errors="backslashreplace"))

    def numbered(items: Iterable[object]) -> list[int]:
        return [numbers.setdefault(item, len(numbers)) for item in items]

    add(program.replicas, root.transfers, options.throwIfLog2ScaleTensorNotInRange)
    add(options.groupNormStridedChannelGrouping, options.enableStochasticRounding)
    add(sorted(options.engineOptions.items()))
    ops: dict[Op, None] = {}
    for body in callees_first(root):
        add(numbered([body]), numbered(body.inputs), numbered(body.outputs))
        for node in body.nodes:
            attrs = {
                name: numbered([item]) if isinstance(item, Value | Buffer) else item
                for name, item in node.attrs.items()
            }
            # The scope is part of the name that the executable gives the op in a profile.
            values = numbered(node.inputs), numbered(node.outputs)
            add(node.op, node.mode.value, node.origin.scope, attrs, values)
            ops[node.op] = None
            if attrs:
                ops.update(dict.fromkeys(ops_in(attrs)))
            if node.callees:
                add(numbered(node.callees), sorted(node.by_ref))
    add([op_digest(op) for op in ops], numbered(interface))
    for item in numbers:
        if isinstance(item, Value):
            add(item.shape, item.dtype.name, item.meta_shape, item.kind.value)
            if item.kind is Kind.CONSTANT and item.data is not None:
                digest.update(item.data.reshape(-1).view("u1").data)
        elif isinstance(item, Buffer):
            add(item.shape, item.dtype.name, item.meta_shape, item.entries)
    return digest.digest()
