"""Compiling for a CPU."""

from typing import Any

from popxl.lowering.functionalise import tables
from popxl.lowering.target import Target
from popxl.ssa.ir import Function, all_steps
from popxl.targets.cpu import convolutions, in_place, layouts, matmuls, sums


def _xla_options(main: Function) -> dict[str, Any]:
    # The default schedule starts all that it can at once, such as every remote load.
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if any(step.op in (in_place.BARRIER, tables.IN_ORDER) for step in all_steps(main)):
        options["xla_disable_hlo_passes"] = ",".join(in_place.PASSES_THAT_BREAK_BARRIERS)
    return options


CPU = Target(
    name="cpu",
    late=(in_place.fence_partial_updates,),
    replacements={tables.IN_ORDER: in_place.BARRIER, **sums.REPLACEMENTS},
    primitive_rules={
        **layouts.RULES,
        "conv_general_dilated": (convolutions.convolutions,),
        "dot_general": (matmuls.matmuls,),
        "reduce_sum": (layouts.sums_of_images, sums.short_sums),
    },
    xla_options=_xla_options,
)
