"""Trees of replica groupings, and cutting a grouping down to one instance or link domain.

A link domain (ILD) is a set of IPUs that are joined by fast links. Programs ask for its size to
decide how far to shard their weights.
"""

import functools
import json
import logging
import os
from collections.abc import Iterable
from typing import Self

import popxl
from popxl import ReplicaGrouping
from popxl_addons import _core
from popxl_addons.dot_tree import DotTree

_TARGET_OPTIONS = "POPLAR_TARGET_OPTIONS"
_LARGEST_DEFAULT_DOMAIN = 64


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    """A tree of replica groupings."""

    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping | None) -> Self:
        """Return a tree with the one grouping under each of the dotted `names`."""
        return cls.from_dict(dict.fromkeys(names, value))


def fill_none_group(rg: ReplicaGrouping | None, none_value: ReplicaGrouping) -> ReplicaGrouping:
    """Return `rg`, or `none_value` if it is None."""
    return none_value if rg is None else rg


def _or_all_replicas(grouping: ReplicaGrouping | None) -> ReplicaGrouping:
    return popxl.gir().replica_grouping() if grouping is None else grouping


def get_ild_size_from_popdist() -> int:
    """Return `ipuLinkDomainSize` from `POPLAR_TARGET_OPTIONS`, or else the replicas, up to 64."""
    text = os.environ.get(_TARGET_OPTIONS) or "{}"
    try:
        size = json.loads(text).get("ipuLinkDomainSize")
        if size is not None:
            return int(size)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f'{_TARGET_OPTIONS} is {text!r}, but must be JSON like {{"ipuLinkDomainSize": 16}}.'
        ) from None
    if _core.launched():
        _warn_of_default_domain()
    return min(popxl.gir().replication_factor, _LARGEST_DEFAULT_DOMAIN)


@functools.cache
def _warn_of_default_domain() -> None:
    logging.getLogger(__name__).warning(
        f"{_TARGET_OPTIONS} gives no ipuLinkDomainSize, so a link domain is taken to hold all "
        f"replicas, up to {_LARGEST_DEFAULT_DOMAIN}."
    )


def _crosses(grouping: ReplicaGrouping | None, replicas: int) -> bool:
    grouping = _or_all_replicas(grouping)
    return grouping.stride * grouping.group_size > replicas


def _within(grouping: ReplicaGrouping | None, replicas: int, what: str) -> ReplicaGrouping:
    grouping = _or_all_replicas(grouping)
    if not _crosses(grouping, replicas):
        return grouping
    if grouping.stride > replicas:
        raise ValueError(
            f"{grouping} cannot be cut down to {what} of {replicas} replicas, because its stride "
            "is larger than that. Use a smaller stride."
        )
    return popxl.gir().replica_grouping(grouping.stride, replicas // grouping.stride)


def is_cross_ild(replica_grouping: ReplicaGrouping | None) -> bool:
    """Whether a group spans more replicas than a link domain has."""
    return _crosses(replica_grouping, get_ild_size_from_popdist())


def is_cross_instance(replica_grouping: ReplicaGrouping | None) -> bool:
    """Whether a group spans more replicas than an instance has."""
    return _crosses(replica_grouping, popxl.gir().instance_replication_factor)


def get_ild_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """Return the grouping with the same stride whose groups stay within a link domain."""
    return _within(replica_grouping, get_ild_size_from_popdist(), "a link domain")


def get_instance_replica_grouping(
    replica_grouping: ReplicaGrouping | None = None,
) -> ReplicaGrouping:
    """Return the grouping with the same stride whose groups stay within an instance."""
    return _within(replica_grouping, popxl.gir().instance_replication_factor, "an instance")
