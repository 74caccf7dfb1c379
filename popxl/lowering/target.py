"""All that the lowering needs to know about the kind of device that it compiles for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr

from popxl.lowering.equations import Rules
from popxl.ssa.ir import AnyOp, Pass

DEVICE_MEMORY, HOST_MEMORY = "device", "pinned_host"


@dataclass(frozen=True, eq=False)
class Target:
    """A plain record. With the defaults, a program is compiled just as it was written.

    Attributes:
        name: Identifies the target in the cache key.
        early: The passes before folding, which see one replica's shapes.
        vendor: More such passes, which bring in the kernels of a vendor's library. If the program
            then fails to compile, it is compiled without them.
        late: The passes after sums have been hoisted, just before tracing.
        replacements: Ops to trace in place of others. They take and give the same.
        primitive_rules: For the name of a JAX primitive, the rules to try in its place. They reach
            inside every op, gradients and custom ops included.
        value_rules: More such rules, without which a value would be wrong. None is ever skipped.
        is_fenced: Whether arithmetic is kept from being changed by XLA, as `fences.py` describes.
        passes_bits: Whether patched buffers of bfloat16 or float8 are held as `bits.py` describes.
        buffer_memory: The kind of memory that remote buffers live in.
        pins_downloads: Whether large arrays reach the host faster through its pinned memory.
        shares_host_memory: Whether the devices' memory is ordinary memory of the host.
        matmul_precision: JAX's name for the precision of float32 products.
        xla_options: Gives the options that XLA needs for a traced program.
    """

    name: str
    early: tuple[Pass, ...] = ()
    vendor: tuple[Pass, ...] = ()
    late: tuple[Pass, ...] = ()
    replacements: Mapping[AnyOp, AnyOp] = field(default_factory=dict)
    primitive_rules: Rules = field(default_factory=dict)
    value_rules: Rules = field(default_factory=dict)
    is_fenced: bool = False
    passes_bits: bool = False
    buffer_memory: str = DEVICE_MEMORY
    pins_downloads: bool = False
    shares_host_memory: bool = False
    matmul_precision: str | None = None
    xla_options: Callable[[Jaxpr], dict[str, Any]] = lambda jaxpr: {}
