"""Work on shared files that one instance does for all."""

from collections.abc import Callable

import popxl
from popxl._base.instance import this_instance
from popxl.runtime.distributed import job


def on_first_instance(ir: popxl.Ir, purpose: str, work: Callable[[], object]) -> None:
    """Call `work` in instance 0 alone. Every instance returns, or raises, once it has finished.

    It can be used while graphs are built. `purpose` completes the sentence "It is about to ...".
    """
    if ir.instance_replication_factor == ir.replication_factor:
        work()
        return
    job.join()
    succeeded = False
    try:
        if this_instance().rank == 0:
            work()
        succeeded = True
    finally:
        all_succeeded = all(job.exchange(purpose, succeeded))
    if not all_succeeded:
        raise OSError(f"Instance 0 could not {purpose}. Its own error says why.")
