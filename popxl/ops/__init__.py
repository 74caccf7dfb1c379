"""The functions that add ops to the current graph.

A name that ends in `_` returns an alias of its operand: it writes in place, or makes a view.
"""

# ruff: noqa: F403
from types import ModuleType as _ModuleType

from popxl.ops import _subscript, collectives, utils, var_updates
from popxl.ops.activations import *
from popxl.ops.arithmetic import *
from popxl.ops.attention import *
from popxl.ops.call import *
from popxl.ops.cast import *
from popxl.ops.code_copy import *
from popxl.ops.comparison import *
from popxl.ops.conditional import *
from popxl.ops.conv import *
from popxl.ops.copies import *
from popxl.ops.creation import *
from popxl.ops.dynamic import *
from popxl.ops.einsum import *
from popxl.ops.gather import *
from popxl.ops.init import init
from popxl.ops.interpolate import *
from popxl.ops.matmul import *
from popxl.ops.negative_log_likelihood import *
from popxl.ops.norm import *
from popxl.ops.pool import *
from popxl.ops.print_tensor import *
from popxl.ops.quantized import *
from popxl.ops.random import *
from popxl.ops.random_seed import *
from popxl.ops.reductions import *
from popxl.ops.repeat import *
from popxl.ops.replica_index import *
from popxl.ops.roi_align import *
from popxl.ops.scan import *
from popxl.ops.scatter import *
from popxl.ops.scatter_reduce import *
from popxl.ops.shape import *
from popxl.ops.slice import *
from popxl.ops.sorting import *
from popxl.ops.transfers import host_load, host_store, remote_load, remote_load_, remote_store
from popxl.ops.unary import *

__all__ = ["collectives", "var_updates"]
__all__ += [n for n, v in globals().items() if n[0] != "_" and not isinstance(v, _ModuleType)]
