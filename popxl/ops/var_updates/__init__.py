"""The building blocks of optimizers. All but the updaters write in place, and none has a gradient.

A factor is a number, fixed when the graph is built, or a scalar Tensor, read when it runs.
With the session option `enableStochasticRounding`, what they write in half precision is rounded
stochastically.
"""

# ruff: noqa: F403
from popxl.ops.var_updates import accumulate, adam, utils
from popxl.ops.var_updates.accumulate import *
from popxl.ops.var_updates.adam import *

__all__ = [*accumulate.__all__, *adam.__all__]
