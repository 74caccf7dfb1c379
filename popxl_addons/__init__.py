"""Modules, layers and transforms for large models in PopXL."""

from popxl_addons import ops
from popxl_addons.debugging import print_tensor, print_text
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, function
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.route_tensor import is_subgraph, route_tensor_into_graph
from popxl_addons.utils import OrderedDict, WeightsDict, timer
from popxl_addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)
