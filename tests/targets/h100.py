"""XLA's own CUDA compiler, run for an H100 on a host that has no GPU.

It needs JAX's CUDA plugin, which `make test-cuda` installs in a folder of its own.
"""

import functools
import importlib.util
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax.experimental import topologies
from jaxlib import xla_client

from popxl.lowering.computation import Computation, tracing_settings
from popxl.lowering.pipeline import lower
from popxl.runtime.devices.info import DeviceInfo
from popxl.runtime.devices.selection import select_devices
from popxl.targets import target_for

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
_ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    """One line of optimised HLO. `type` is as printed, such as `f32[8,4]{1,0}`."""

    name: str
    type: str
    opcode: str
    operands: list["Instruction"]
    text: str


class Compiled(NamedTuple):
    """A program after all of XLA's passes. Each computation of `hlo` is in the order of its run."""

    hlo: str
    ptx: str
    options: dict

    def instructions(self, *opcodes):
        """Return the instructions with one of these opcodes, or all, those in fusions included."""
        known, found = {}, []
        for line in self.hlo.splitlines():
            if match := _INSTRUCTION.match(line):
                name, typed, opcode, rest = match.groups()
                operands = [known[n] for n in re.findall(r"%([^\s,)]+)", rest.split(")")[0])]
                known[name] = Instruction(name, typed, opcode, operands, line)
                found.append(known[name])
        return [each for each in found if not opcodes or each.opcode in opcodes]

    def library_calls(self):
        """Return the instructions that cuBLAS, cuDNN, NCCL or a Triton product carry out."""
        collectives = ("all-", "reduce-scatter", "collective-")
        return [
            each
            for each in self.instructions()
            if each.opcode in ("custom-call", "dot", "convolution")
            or each.opcode.startswith(collectives)
        ]


@functools.cache
def _gpus():
    # XLA makes stack traces of errors that it expects, and naming their frames takes seconds.
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology="1x1x8"
    )
    return topology.devices


def _compile(module, gpus, options):
    settings = compiler.get_compile_options(
        1, len(gpus), np.arange(len(gpus))[None], env_options_overrides=options
    )
    return gpus[0].client.compile(module, xla_client.DeviceList(tuple(gpus)), settings)


def compile_for_h100(ir, placement=None, target=None, with_ptx=False):
    """Compile `ir` as a Session would on a host with eight H100s."""
    target = target or target_for("gpu")
    # Devices that only compile have no kinds of memory, so the program is traced on CPUs.
    layout, mesh = select_devices(ir._program, DeviceInfo("cpu", 1), placement)
    traced = Computation(lower(ir._program.main, layout), mesh, target).trace("program")
    with tracing_settings(target):
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir("stablehlo")
    options, gpus = target.xla_options(traced.jaxpr.jaxpr), _gpus()[: mesh.size]
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"} if with_ptx else {}
        try:
            executable = _compile(module, gpus, options | dump)
        except jax.errors.JaxRuntimeError as error:
            if "Couldn't find output tile sizes" not in str(error):
                raise
            # With a device, XLA tries many tilings of a product, and cuBLAS. Without, it tries one.
            executable = _compile(module, gpus, options | dump | _ONLY_CUBLAS)
        ptx = "".join(path.read_text() for path in sorted(Path(folder).glob("*.ptx")))
    return Compiled(executable.hlo_modules()[0].to_string(), ptx, options)
