"""A random seed that lasts from run to run, and goes into checkpoints."""

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.tensor import Variable


def seed_variable(
    seed: int, replica_grouping: ReplicaGrouping | None = None
) -> tuple[Variable, Tensor]:
    """Add the variable `random_seed`, with a seed for each group: by default, for each replica.

    Returns:
        The variable for the Session, and the tensor for the program, which may update it in place.
        Here they are one object.
    """
    grouping = replica_grouping or popxl.gir().replica_grouping(group_size=1)
    seeds = popxl.create_seeds(seed, replicas=grouping.num_groups)
    variable = popxl.variable(seeds, popxl.uint32, "random_seed", replica_grouping=grouping)
    return variable, variable
