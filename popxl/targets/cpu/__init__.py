"""Compiling for a CPU."""

from typing import Any

from popxl.lowering.functionalise import tables
from popxl.lowering.target import Target
from popxl.ssa.ir import Function, all_steps
from popxl.targets.cpu import convolutions, in_place, layouts, matmuls, options, reductions

CPU = Target(
    name="cpu",
    late=(in_place.fence_partial_updates,),
    replacements={tables.IN_ORDER: in_place.BARRIER, **reductions.REPLACEMENTS},
    primitive_rules={
        **layouts.RULES,
        "conv_general_dilated": (convolutions.convolutions,),
        "dot_general": (matmuls.matmuls,),
        **reductions.RULES,
    },
    is_fenced=True,
    xla_options=options.xla_options,
)
