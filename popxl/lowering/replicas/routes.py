"""Planning a permutation of replicas, so that only what changes devices travels.

Each device stacks the values of its replicas. In a *round*, it sends some rows of that stack to at
most one device, and receives from at most one. Each replica then picks its row from a pool: the
stack, what each round brought, and a last row of zeros. For a ring of 4 replicas on 2 devices:

    stacks  [a, b]        [c, d]
    pools   [a, b, d, 0]  [c, d, b, 0]
    picks   2, 0          2, 0           ->   d, a, b, c
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from popxl.lowering.replicas.axes import by_stride, row_among, rows
from popxl.lowering.replicas.exchanges import Pairs
from popxl.lowering.replicas.placement import Placement
from popxl.ssa.ir import Axes


class Round(NamedTuple):
    """The pairs of devices, and for each replica the rows that its device sends."""

    devices: Pairs
    sent: tuple[tuple[int, ...], ...]


def routes_for(
    sources: Mapping[int, int], placement: Placement, axes: Axes
) -> tuple[list[Round], tuple[int, ...]]:
    """Return the rounds, and the row of its pool that each replica picks.

    Args:
        sources: The replica that each one receives from, if any.
        placement: Where the replicas are.
        axes: Those of the fold that are stacked. No value moves along the others.
    """
    fold, replicas = placement.fold, range(placement.replicas)

    # For each pair of devices, the rows that go from one to the other, and who wants each.
    traffic: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    picks = {}
    for replica, source in sources.items():
        row = row_among(by_stride(axes), source)
        if source // fold == replica // fold:
            picks[replica] = row
        else:
            traffic[source // fold, replica // fold][row].append(replica)

    rounds, pooled = [], rows(axes)
    for devices in _matchings(traffic):
        count = max(len(traffic[pair]) for pair in devices)
        sent = [[0] * count for _ in range(placement.devices)]
        for pair in devices:
            for position, (row, receivers) in enumerate(traffic[pair].items()):
                sent[pair[0]][position] = row
                picks.update(dict.fromkeys(receivers, pooled + position))
        rounds.append(Round(devices, tuple(tuple(sent[r // fold]) for r in replicas)))
        pooled += count
    return rounds, tuple(picks.get(replica, pooled) for replica in replicas)


def _matchings(pairs: Iterable[tuple[int, int]]) -> list[Pairs]:
    """Split `pairs` into sets in which no device is twice a source, or twice a destination."""
    matchings: list[dict[int, int]] = []
    for source, to in pairs:
        free = next((m for m in matchings if source not in m and to not in m.values()), None)
        if free is None:
            matchings.append(free := {})
        free[source] = to
    return [tuple(matching.items()) for matching in matchings]
