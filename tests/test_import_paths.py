"""Every path that a program may import from resolves, however the package is laid out."""

import importlib
import subprocess
import sys
import types

import pytest

ROOT = """context dtypes errors fp8_utils graph ir module ops random_seed remote_buffer
replica_grouping session streams tensor tensor_location testing transforms utils"""
OPS = """activations arithmetic call cast code_copy collectives collectives.across_ipus
collectives.across_replicas collectives.collectives comparison conditional conv copies dynamic
einsum gather init interpolate matmul negative_log_likelihood norm pool print_tensor random
random_seed reductions repeat roi_align scatter scatter_reduce shape slice sorting transfers unary
utils var_updates var_updates.accumulate var_updates.adam var_updates.utils"""
MODULES = [
    *(f"popxl.{name}" for name in ROOT.split()),
    *(f"popxl.ops.{name}" for name in OPS.split()),
    *(f"popxl.transforms.{name}" for name in ("autodiff", "decompose_sum", "merge_exchange")),
    *("popart", "popart._internal.ir", "popdist"),
]
NAMES = {
    "popxl.context": "get_current_context op_debug_context",
    "popxl.dtypes": "dtype float16 float32 int32",
    "popxl.errors": "UndefinedValue",
    "popxl.fp8_utils": "host_pow2scale_cast_to_fp8",
    "popxl.graph": "Graph",
    "popxl.ops": "collectives var_updates rename identity",
    "popxl.ops.call": "CallSiteInfo",
    "popxl.ops.collectives.collectives": "CollectiveOps",
    "popxl.ops.conv": "PadType",
    "popxl.ops.negative_log_likelihood": "nll_loss_with_softmax_grad",
    "popxl.ops.utils": "check_in_graph check_tensor_ipu_and_tile_set",
    "popxl.session": "Session d2hStreamBufferMaps h2dStreamBufferMaps",
    "popxl.streams": "DeviceToHostStream HostToDeviceStream",
    "popxl.tensor": "HostTensor Tensor Variable",
    "popxl.transforms": "GradGraphInfo autodiff decompose_sum merge_exchange",
    "popxl.transforms.autodiff": "ExpectedConnection ExpectedConnectionType GradGraphInfo autodiff",
    "popxl.utils": "to_numpy",
}


@pytest.mark.parametrize("path", MODULES)
def test_a_public_module_imports(path):
    module = importlib.import_module(path)
    assert [name for name in NAMES.get(path, "").split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("path", ["popxl.ops.call", "popxl.transforms.autodiff"])
def test_a_path_is_a_module_to_import_and_a_function_as_an_attribute(path):
    package, name = path.rsplit(".", 1)
    module = importlib.import_module(path)
    assert isinstance(module, types.ModuleType)
    assert getattr(importlib.import_module(package), name) is getattr(module, name)


def test_a_bare_import_reaches_the_subpackages():
    script = "import popxl; popxl.transforms.autodiff, popxl.ops.collectives.replicated_all_reduce"
    subprocess.run([sys.executable, "-c", script], check=True)
