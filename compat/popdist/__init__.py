"""The launcher's settings, under the names that PopXL programs use.

Without a launcher, this process is the only instance and has one replica.
"""

from popxl._base import instance, refusals
from popxl.runtime.distributed.job import join as init


def isPopdistEnvSet() -> bool:
    """Return whether a launcher started this process as an instance."""
    return instance.launched() is not None


def getInstanceIndex() -> int:
    """Return the position of this instance, from 0."""
    return instance.this_instance().rank


def getNumInstances() -> int:
    """Return the number of processes in the job."""
    return instance.this_instance().instances


def getNumTotalReplicas() -> int:
    """Return the number of replicas over all instances."""
    return instance.this_instance().replicas


def getNumLocalReplicas() -> int:
    """Return the number of replicas in this instance."""
    return instance.this_instance().local_replicas


def getReplicaIndexOffset() -> int:
    """Return the index of the first replica in this instance."""
    return instance.this_instance().first_replica


__getattr__ = refusals.refuse_the_rest(
    __name__,
    'Build the program with `popxl.Ir("popdist")`, and exchange data with `popxl.ops.collectives`.',
)
