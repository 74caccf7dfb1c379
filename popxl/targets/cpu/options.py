"""The options that XLA compiles with for a CPU."""

from typing import Any

from popxl.xla.jaxprs import nested
from popxl.xla.primitives import BARRIER

# This pass would remove the barriers before kernels are fused and copies are inserted.
_BARRIER_REMOVAL = "cse_barrier_expander"
# This one makes one kernel of a small loop, and aborts the process if that has a barrier.
_SMALL_LOOPS = "small-while-loop-hoisting"
# The library's other fusions, around reductions, drop casts and NaN, and some give wrong sums.
_LIBRARY_CALLS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def xla_options(jaxpr: Any) -> dict[str, Any]:
    """Return the options for a traced program."""
    passes = [_BARRIER_REMOVAL]
    if any(each.is_in_a_loop and each.name == BARRIER for each in nested(jaxpr)):
        passes.append(_SMALL_LOOPS)
    return {
        "xla_disable_hlo_passes": ",".join(passes),
        "xla_cpu_experimental_ynn_fusion_type": _LIBRARY_CALLS,
        # Otherwise a cast to a narrower type and back is dropped.
        "xla_allow_excess_precision": False,
        # The default schedule starts all that it can at once, such as every remote load.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # The default leaves half of AVX-512 unused. A CPU with shorter vectors uses those.
        "xla_cpu_prefer_vector_width": 512,
    }
