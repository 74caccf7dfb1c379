"""Checking that the instances upload equal values for the variables that their replicas share.

Every instance supplies the whole of a variable, but only a group that spans instances needs them to
agree. The rows of groups that lie within one instance are not even read, so each instance may fill
just its own.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from popxl._base.instance import this_instance
from popxl.core.ir import Slot, Weight
from popxl.runtime.distributed import job
from popxl.runtime.distributed.links import JobError

_MOST_NAMED = 5


class _Part(NamedTuple):
    """Some bytes of a host copy, on which the instances `ranks` must agree."""

    variable: str
    label: str
    ranks: frozenset[int]
    data: np.ndarray


def require_same_variables(weights: Iterable[Weight]) -> None:
    """Raise `JobError` in every instance, unless all are about to upload the same shared values.

    If no group of `weights` spans instances, this waits for nobody.
    """
    parts = sorted((part for w in weights for part in _parts(w)), key=lambda part: part.variable)
    if not parts:
        return
    rank, names = this_instance().rank, list(dict.fromkeys(part.variable for part in parts))
    # A CRC finds any accident, at the speed of memory, and releases the GIL meanwhile.
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(lambda p: zlib.crc32(p.data) if rank in p.ranks else None, parts))
    everyone = job.exchange(
        f"upload {_listed(names)} ({zlib.crc32(ascii(names).encode()):x})", sums
    )
    unequal = [
        (part, min(part.ranks), other)
        for part, found in zip(parts, zip(*everyone, strict=True), strict=True)
        for other in sorted(part.ranks)
        if found[other] != found[min(part.ranks)]
    ]
    if unequal:
        part, first, other = unequal[0]
        rest = [*dict.fromkeys(p.variable for p, _, _ in unequal if p.variable != part.variable)]
        raise JobError(
            f"Variable '{part.variable}'{part.label} differs between instances {first} and "
            f"{other}, whose replicas share it.{f' So do {_listed(rest)}.' * bool(rest)} Seed "
            "the initial values alike, load a checkpoint before entering the Session, or give the "
            "variable a `replica_grouping` that keeps the instances apart."
        )


def _parts(weight: Weight) -> Iterator[_Part]:
    program = weight.value.body.program
    if program.replicas == program.local_replicas:
        return
    groups = weight.assignment or (0,) * program.replicas
    # The instances that hold each shard of each group. A variable that is not sharded has one.
    holders: dict[int, dict[int, set[int]]] = {}
    for replica, group in enumerate(groups):
        shard = weight.pieces[replica] if weight.pieces else 0
        rank = replica // program.local_replicas
        holders.setdefault(group, {}).setdefault(shard, set()).add(rank)
    storage = weight.location.buffer if isinstance(weight.location, Slot) else weight.location
    size = math.prod(storage.shape) if weight.pieces else weight.value.nelms
    rows = weight.host.reshape(max(groups) + 1, weight.value.nelms)
    for group, shards in holders.items():
        members = sorted(set[int]().union(*shards.values()))
        if len(members) == 1:
            continue
        for shard, ranks in shards.items():
            if len(ranks) == 1:
                # One witness shows whether the shards come from one value. If every member were
                # one, each would have to read all of a model that it holds a fraction of.
                ranks = ranks | {members[members.index(min(ranks)) - 1]}
            label = f" (group {group})" * (len(holders) > 1)
            data = np.ascontiguousarray(rows[group, shard * size :][:size]).view(np.uint8)
            yield _Part(weight.value.name, label, frozenset(ranks), data)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + f" and {more} more" * (more > 0)
