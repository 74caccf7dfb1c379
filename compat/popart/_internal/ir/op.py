"""The classes, such as `MatMulOp`, by which programs count the items of `_pb_graph.getOps()`."""

from popxl._base import refusals
from popxl._build.stand_ins import OP_CLASSES

globals().update(OP_CLASSES)

__getattr__ = refusals.refuse_the_rest(__name__, "Inspect graphs with `Graph.listing()`.")
