"""Steps that combine the replicas' tensors."""

import math

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.steps.formulas import formula


def collective(draft, x):
    if draft.replicas == 1:
        return None
    group, size = draft.collective_group(), math.prod(x.shape)
    reductions = (
        ["add", "add"] + ["mean"] * (x.dtype in FLOATS) + ["max"] * (not draft.needs_gradient)
    )
    attrs = {"reduction": draft.rng.choice(reductions), "group": group}
    if draft.chance(0.2) and size * group.count(0) <= draft.limit:
        shape, grad = (group.count(0), *x.shape), draft.rng.choice(["slice", "sum"])
        return draft.emit("all_gather", x, shape=shape, group=group, grad=grad)
    if draft.chance(0.2) and not draft.needs_gradient:
        return draft.emit("reduce_scatter", x, shape=(-(-size // group.count(0)),), **attrs)
    return draft.emit("all_reduce", x, **attrs)


def perhaps_all_reduced(draft, x):
    """A sum over replicas may join the product before it, so it often follows one."""
    if draft.replicas == 1 or draft.chance(0.5):
        return x
    return collective(draft, (draft.chance(0.5) and formula(draft, x)) or x)
