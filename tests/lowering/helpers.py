"""What the tests of the lowering share."""

import functools
import sys

import numpy as np
from jax.sharding import Mesh

import popxl
from popxl._base.jax_internals import cpu_devices
from popxl.lowering.computation import Computation
from popxl.lowering.pipeline import lower_roots, optimise, refine
from popxl.lowering.replicas.placement import AXIS, Placement
from popxl.runtime.compile.compiler import obtain_executable
from popxl.ssa.ir import all_steps
from popxl.targets import CPU
from popxl.xla.emit import emit
from popxl.xla.tracing import traced
from popxl.xla.types import temps_for


def here(offset=0):
    """Return the caller's file and line, as errors give them."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def nothing():
    return graph_of(lambda: None)


def per_replica(data, dtype=None):
    """Return a variable that starts with one row of `data` on each replica."""
    grouping = popxl.gir().replica_grouping(group_size=1)
    return popxl.variable(np.asarray(data), dtype, replica_grouping=grouping)


def lowered(ir, devices=1):
    return lower_roots(ir._program, Placement(ir.replication_factor, devices))[None]


def step_names(ir, devices=1):
    return [step.op.name for step in all_steps(optimise(lowered(ir, devices), CPU))]


def computation(ir, devices=1):
    return Computation(lowered(ir, devices), Mesh(np.array(cpu_devices(devices)), (AXIS,)), CPU)


def scratch_bytes(ir, devices=1):
    """Return the memory that XLA needs on each device, beyond arguments and results."""
    compiled = obtain_executable(ir._program, computation(ir, devices)).compiled
    return compiled.memory_analysis().temp_size_in_bytes


def with_cpu_rules(function, *arrays, is_native=False):
    """Return `function`, for arrays like these, after the CPU's rewrites in JAX."""
    target = CPU if is_native else CPU.without_vendor_kernels()
    refined, _ = refine(traced(function, temps_for(arrays)), target)
    return functools.partial(emit, refined)
