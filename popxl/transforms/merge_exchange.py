"""Grouping transfers, which PopXL does to overlap them on an IPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from popxl.context import get_current_graph, in_sequence, io_tiles
from popxl.core.builtins import TRANSFERS
from popxl.core.ir import Node
from popxl.ops.init import _init


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Count each run of independent transfers that the block adds to this graph as one op.

    Values do not change, and the transfers of a group still happen in the order they were made.
    """
    body = get_current_graph()._body
    start = len(body.nodes)
    yield
    for group in _groups(body.nodes[start:]):
        last = group[-1]
        if len(group) > 1 and any(node.merged_into is not last for node in group):
            for node in group:
                node.merged_into = last
            for hook in list(body.hooks.values()):
                hook(last)


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Enter `io_tiles()`, `merge_exchange()` and `in_sequence(False)` together.

    Raises:
        RuntimeError: With `verify_overlap`, if the block is more than one op after merging.
    """
    body = get_current_graph()._body
    start = len(body.nodes)
    with io_tiles(), merge_exchange(), in_sequence(False):
        yield
    groups = _groups(body.nodes[start:])
    if verify_overlap and len(groups) > 1:
        raise RuntimeError(
            f"More than one op is left in `io_tile_exchange` after merging: {groups[1][0]} cannot "
            f"join {groups[0][0]}. Keep only independent transfers in the block, or pass "
            "`verify_overlap=False`."
        )


def _groups(nodes: Sequence[Node]) -> list[list[Node]]:
    """Split `nodes` into runs of independent transfers and single other ops, leaving out `init`."""
    groups: list[list[Node]] = []
    open_group: set[Node] = set()
    for node in nodes:
        if node.op is _init:
            continue
        is_transfer = node.op in TRANSFERS
        if open_group and is_transfer and open_group.isdisjoint(v.producer for v in node.inputs):
            groups[-1].append(node)
            open_group.add(node)
        else:
            groups.append([node])
            open_group = {node} if is_transfer else set()
    return groups
