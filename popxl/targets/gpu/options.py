"""The options that XLA compiles with for a GPU."""

from typing import Any

import jax

from popxl.targets.gpu import prefetch
from popxl.targets.gpu.collectives import COLLECTIVES
from popxl.xla.control_flow import SCAN, SWITCH, WHILE
from popxl.xla.jaxprs import nested, primitives_in
from popxl.xla.primitives import DYNAMIC_SLICE, names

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
# Without command buffers, small kernels start slower, so they are turned off only for a reason.
_NO_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}
# The host waits for the condition of a branch that holds a loop, as the fallback of attention does,
# unless loops are recorded too. But that slowed a decoding loop down, so a program's own never are.
_RECORDED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL"
# These passes have the host work out the offsets of a loop's slices, which cannot be recorded.
_HOST_OFFSET_PASSES = ("dynamic-slice-annotator",)
_RECORDED_LOOPS = {
    "xla_gpu_enable_command_buffer": f"{_RECORDED},WHILE",
    "xla_disable_hlo_passes": ",".join(_DISABLED_PASSES + _HOST_OFFSET_PASSES),
}
_LOOPS = SCAN, WHILE
_CUDNN = names("dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper")
_OVERLAPPING = {"xla_gpu_enable_latency_hiding_scheduler": True}
# A load overlaps arithmetic only with both options.
_FOR_LARGE_LOADS = _OVERLAPPING | _NO_COMMAND_BUFFERS
# XLA merges collectives up to 30 MB of results. For reduce-scatters that is so many gradients that
# they would all wait for the end of the backward pass.
_FOR_COLLECTIVES = _OVERLAPPING | {"xla_gpu_reduce_scatter_combine_threshold_bytes": 2**23}
# Branches nested 32 deep compile in seconds, but were not seen to finish on an H100. The suspect is
# the recording of graphs within graphs, which is what a command buffer makes of branches.
_DEEPEST_RECORDED_BRANCH = 8


def xla_options(jaxpr: Any) -> dict[str, Any]:
    """Return the options for a traced program."""
    options = dict(_ALWAYS)
    if _has_loops_only_beside_cudnn(jaxpr):
        options |= _RECORDED_LOOPS
    for equation in nested(jaxpr):
        if equation.name == DYNAMIC_SLICE and _is_a_large_load(equation.result):
            options |= _FOR_LARGE_LOADS
        if equation.name in COLLECTIVES:
            options |= _FOR_COLLECTIVES
        if equation.branches > _DEEPEST_RECORDED_BRANCH:
            options |= _NO_COMMAND_BUFFERS
    return options


def _has_loops_only_beside_cudnn(jaxpr: Any) -> bool:
    """Whether there are loops, and all are on the other sides of branches that call cuDNN."""
    found = list(nested(jaxpr))
    sides = [each.equation.params["branches"] for each in found if each.name == SWITCH]
    beside = {
        each.equation
        for first, *others in sides
        if not primitives_in(first).isdisjoint(_CUDNN) and primitives_in(first).isdisjoint(_LOOPS)
        for other in others
        for each in nested(other)
    }
    loops = {each.equation for each in found if each.name in _LOOPS}
    return bool(loops) and loops <= beside


def _is_a_large_load(entry: Any) -> bool:
    is_large = entry.size * entry.dtype.itemsize >= prefetch.LARGE_ENTRY_BYTES
    return is_large and entry.memory_space is jax.memory.Space.Host
