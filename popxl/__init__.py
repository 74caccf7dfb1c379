"""The PopXL API, compiled onto JAX and XLA.

Build an `Ir` from the functions in `popxl.ops`, then run it in a `Session`.
"""

from popxl._base.collector import collector_paused as _collector_paused

with _collector_paused(is_lasting=True):  # Collections would take a seventh of the import.
    from popxl import (
        dtypes,
        errors,
        fp8_utils,
        ops,
        optim,
        session,
        tensor,
        testing,
        transforms,
        utils,
    )
from popxl._base.version import __version__
from popxl._build.tensor_spec import TensorSpec
from popxl._build.variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_variable,
    variable,
)
from popxl.context import (
    gcg,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
)
from popxl.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from popxl.graph import Graph
from popxl.ir import Ir
from popxl.module import Module
from popxl.ops._custom import custom_op
from popxl.quantization import dequantize, quantize
from popxl.random_seed import create_seeds
from popxl.remote_buffer import RemoteBuffer, remote_buffer, replica_sharded_buffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.session import Session
from popxl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from popxl.tensor import Tensor, TensorByRef, constant, graph_input, graph_output
from popxl.tensor_location import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)
from popxl.transforms._function import function
from popxl.transforms.autodiff._value_and_grad import value_and_grad

__all__ = [
    "DeviceToHostStream",
    "ExecutionContext",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "Module",
    "RemoteBuffer",
    "ReplicaGrouping",
    "ReplicatedTensorSharding",
    "Session",
    "Tensor",
    "TensorByRef",
    "TensorLocation",
    "TensorSpec",
    "TensorStorage",
    "TileSet",
    "bfloat16",
    "bool",
    "complex128",
    "complex64",
    "constant",
    "create_seeds",
    "custom_op",
    "d2h_stream",
    "dequantize",
    "double",
    "dtype",
    "dtypes",
    "errors",
    "float",
    "float16",
    "float32",
    "float64",
    "float8_143",
    "float8_152",
    "fp8_utils",
    "function",
    "gcg",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "half",
    "in_sequence",
    "int16",
    "int32",
    "int64",
    "int8",
    "io_tiles",
    "ipu",
    "name_scope",
    "ops",
    "optim",
    "quantize",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "tensor",
    "testing",
    "transforms",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
    "utils",
    "value_and_grad",
    "variable",
]
