"""The functions that add ops to the current graph.

A name that ends in `_` returns an alias of its operand: it writes in place, or makes a view.
"""

from popxl.ops.arithmetic import add, add_, mul
from popxl.ops.init import init
from popxl.ops.transfers import host_load, host_store, remote_load, remote_load_, remote_store
