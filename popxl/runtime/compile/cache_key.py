"""The cache key: all that a compiled executable depends on, found without tracing."""

import hashlib
import sys

import jax
import jaxlib
import ml_dtypes
import numpy as np

from popxl._base.jax_internals import flags_in_force
from popxl._base.version import PACKAGE_FOLDER, __version__, source_digest
from popxl.core.call_graph import callees_first
from popxl.core.fingerprint import fingerprint
from popxl.core.ir import Program
from popxl.lowering.computation import Computation
from popxl.runtime.compile.xla_flags import user_flags

# The settings that JAX passes on to XLA's compiler. No version of JAX has all of them.
_JAX_COMPILE_OPTIONS = (
    "jax_compiler_enable_remat_pass",
    "jax_cpu_flush_subnormals",
    "jax_disable_most_optimizations",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
    "jax_xla_profile_version",
)


def program_key(program: Program, computation: Computation) -> bytes:
    """Return the part of the key that is read from the Ir, which may be edited afterwards."""
    lowered, state = computation.lowered, computation.lowered.state
    interface = [*(location for location, _ in state), *lowered.inputs, *lowered.outputs]
    nodes = (node for body in callees_first(lowered.root) for node in body.nodes)
    facts = (
        lowered.placement,
        computation.target.name,
        lowered.floats,
        [i for i, node in enumerate(nodes) if node in lowered.compared],
        # The state's layout is all that an executable takes from the groupings and the other roots.
        len(lowered.written),
        [temp for _, temp in state],
        [
            (location in lowered.patched, location in computation.by_address)
            for location, _ in state
        ],
        computation.fixed,
    )
    return fingerprint(program, lowered.root, interface) + repr(facts).encode()


def cache_key(of_program: bytes, computation: Computation, machine: object) -> bytes:
    """Return 32 bytes that differ whenever the executable could."""
    devices = list(computation.mesh.devices.flat)
    facts = (
        [(device.id, device.device_kind) for device in devices],
        machine,
        [module.__version__ for module in (jax, jaxlib, ml_dtypes, np)],
        sys.version_info[:2],
        user_flags(),
        flags_in_force(),
        list(map(jax.config.values.get, _JAX_COMPILE_OPTIONS)),
    )
    return hashlib.sha256(
        of_program + __version__.encode() + source_digest(PACKAGE_FOLDER) + repr(facts).encode()
    ).digest()
