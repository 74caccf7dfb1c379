"""Compiling for a CPU."""

from collections.abc import Mapping

from popxl.lowering.equations import PrimitiveRule
from popxl.lowering.functionalise import tables
from popxl.lowering.target import Target
from popxl.targets.attention.fusion import attention_pass
from popxl.targets.cpu import (
    attention,
    cached_attention,
    convolutions,
    in_place,
    layouts,
    matmuls,
    narrow_types,
    offsets,
    options,
    pooling,
    reductions,
)


def _joined(
    *tables: Mapping[str, tuple[PrimitiveRule, ...]],
) -> dict[str, tuple[PrimitiveRule, ...]]:
    """Return one table with each primitive's rules in the order given."""
    rules: dict[str, tuple[PrimitiveRule, ...]] = {}
    for table in tables:
        for name, added in table.items():
            rules[name] = rules.get(name, ()) + added
    return rules


CPU = Target(
    name="cpu",
    early=(attention_pass(attention.KERNEL),),
    late=(
        offsets.hide_offsets,
        in_place.fence_partial_updates,
    ),
    replacements={
        tables.IN_ORDER: in_place.BARRIER,
        **cached_attention.REPLACEMENTS,
        **reductions.REPLACEMENTS,
    },
    primitive_rules=_joined(
        narrow_types.RULES,
        layouts.RULES,
        {
            "conv_general_dilated": (convolutions.convolutions,),
            "dot_general": (matmuls.matmuls,),
            "reduce_window_max": (pooling.max_pools,),
        },
        reductions.RULES,
    ),
    is_fenced=True,
    passes_bits=True,
    shares_host_memory=True,
    xla_options=options.xla_options,
)
