"""XLA's own CUDA compiler, run for an H100 on a host that has no GPU.

It needs JAX's CUDA plugin, which `make test-cuda` installs in a folder of its own.
"""

import functools
import importlib.util
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax.experimental import topologies
from jaxlib import xla_client
from jaxlib.mlir import ir as mlir

from popxl.core.options import FloatMode
from popxl.lowering.computation import Computation, tracing_settings
from popxl.lowering.pipeline import lower_roots
from popxl.runtime.devices.info import DeviceInfo
from popxl.runtime.devices.selection import select_devices
from popxl.targets import target_for
from tests.targets.cudnn_model import as_on_an_h100
from tests.targets.hlo import Compiled

needs_the_plugin = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    reason="JAX's CUDA plugin is not installed. Run `make test-cuda`.",
)

# The SXM card with 80 GB, as a `GpuTargetConfigProto`.
_DESCRIPTION = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98

  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: {2**31 - 1}
  block_dim_limit_y: {2**16 - 1}
  block_dim_limit_z: {2**16 - 1}

  registers_per_block_limit: {2**16}
  registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 << 10}
  shared_memory_per_block_optin: {227 << 10}
  shared_memory_per_core: {228 << 10}
  l2_cache_size: {50 << 20}
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000

  driver_version: "13.0.0"
  runtime_version: "12.8.0"
  compile_time_toolkit_version: "12.8.0"
  dnn_version: "9.10.0"
  cub_version: "3.1.2"
}}
"""
ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


@functools.cache
def _gpus():
    # XLA makes stack traces of errors that it expects, and naming their frames takes seconds.
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology="1x1x8"
    )
    return topology.devices


def _by_xla(module, gpus, options):
    settings = compiler.get_compile_options(
        1, len(gpus), np.arange(len(gpus))[None], env_options_overrides=options
    )
    try:
        return gpus[0].client.compile(module, xla_client.DeviceList(tuple(gpus)), settings)
    except jax.errors.JaxRuntimeError as error:
        if "Couldn't find output tile sizes" in str(error) and not ONLY_CUBLAS.keys() <= {*options}:
            # With a device, XLA tries many tilings of a product, and cuBLAS. Without, it tries one.
            return _by_xla(module, gpus, options | ONLY_CUBLAS)
        if "failed to resolve cuDNN support" in str(error) and _rename_cudnn_calls(module):
            # From jax 0.12 on, XLA wants a device to plan them, so it gets calls that do nothing.
            return _by_xla(module, gpus, options | {"xla_gpu_mock_custom_calls": True})
        raise


def _rename_cudnn_calls(module):
    renamed = []

    def rename(operation):
        attributes = operation.attributes
        if "call_target_name" in attributes and "$fmha" in str(attributes["call_target_name"]):
            name = attributes["call_target_name"].value
            attributes["call_target_name"] = mlir.StringAttr.get(name.replace("__cudnn$", "mock_"))
            renamed.append(name)
        return mlir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(rename)
    return renamed


def _compiled(traced, gpus, options, dumps):
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir("stablehlo")
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"} if dumps else {}
        executable = _by_xla(module, _gpus()[:gpus], options | dump)
        ptx, thunks = (
            "".join(path.read_text() for path in sorted(Path(folder).glob(pattern)))
            for pattern in ("*.ptx", "*after_thunk_passes.txt")
        )
    return Compiled(executable.hlo_modules()[0].to_string(), ptx, thunks, options)


def compile_for_h100(ir, placement=None, target=None, options=None, dumps=False, **floats):
    """Compile `ir` as a Session would on a host with eight H100s.

    `dumps` asks for the PTX and the thunks, and `floats` are the fields of a `FloatMode`.
    """
    target = target or target_for("gpu")
    # Devices that only compile have no kinds of memory, so the program is traced on CPUs.
    layout, mesh = select_devices(ir._program, DeviceInfo("cpu", 1), placement)
    lowered = lower_roots(ir._program, layout, FloatMode(**floats))[None]
    with as_on_an_h100():
        traced = Computation(lowered, mesh, target).trace("program")
    options = target.xla_options(traced.jaxpr.jaxpr) | (options or {})
    with tracing_settings(target):
        return _compiled(traced, mesh.size, options, dumps)


def compile_jax_for_h100(jitted, *arguments, options=None):
    """Compile a function of plain JAX for one H100, with XLA's default options."""
    options = {"xla_gpu_shard_autotuning": False} | (options or {})
    with as_on_an_h100():
        traced = jitted.trace(*arguments)
    return _compiled(traced, 1, options, dumps=False)
