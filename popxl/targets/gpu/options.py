"""The options that XLA compiles with for a GPU."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from popxl.targets.gpu import prefetch

_DISABLED_PASSES = (
    # These move all-reduces past sums and out of loops.
    "all-reduce-reassociate",
    "reduce-scatter-reassociate",
    "while-loop-all-reduce-code-motion",
    # This one moves the widening of float8 after a collective, which hands the float8 to NCCL.
    "collective-quantizer",
)
_ALWAYS = {
    "xla_disable_hlo_passes": ",".join(_DISABLED_PASSES),
    # Otherwise a cast to a narrower type and back is dropped.
    "xla_allow_excess_precision": False,
    # Sharded autotuning waits for every instance to compile, but some may have hit the cache.
    "xla_gpu_shard_autotuning": False,
}
# A load overlaps arithmetic only with both. Without command buffers, small kernels start slower.
_FOR_LARGE_LOADS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_command_buffer": "",
}


def xla_options(jaxpr: core.Jaxpr) -> dict[str, Any]:
    """Return the options for a traced program."""
    has_large_loads = any(map(_is_a_large_load, _equations(jaxpr, set())))
    return _ALWAYS | _FOR_LARGE_LOADS if has_large_loads else _ALWAYS


def _is_a_large_load(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "dynamic_slice":
        return False
    entry: Any = equation.outvars[0].aval
    is_large = entry.size * entry.dtype.itemsize >= prefetch.LARGE_ENTRY_BYTES
    return is_large and entry.memory_space is jax.memory.Space.Host


def _equations(jaxpr: core.Jaxpr, seen: set[core.Jaxpr]) -> Iterator[core.JaxprEqn]:
    seen.add(jaxpr)
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            if inner not in seen:
                yield from _equations(inner, seen)
