"""All that the lowering needs to know about the kind of device that it compiles for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from popxl.lowering.kernel import Kernel
from popxl.ssa.ir import Function, Pass, Step

DEVICE_MEMORY, HOST_MEMORY = "device", "pinned_host"


@dataclass(frozen=True, eq=False)
class Target:
    """A plain record. With the defaults, a program is compiled just as it was written.

    Attributes:
        name: Identifies the target in the cache key.
        early: The passes before folding, which see one replica's shapes.
        fuse: One more such pass, given the kernels and the fold, for those that stand for several
            ops.
        late: The last passes over ops, after sums have been hoisted.
        amend: Given a step and the primitives of its op, returns those to use. This is the last
            moment at which it is known what op a primitive is part of.
        layouts: The passes over primitives that come before kernels are selected.
        kernels: The target's own code for ops and primitives. The first that applies is taken.
        memory: The passes over primitives that decide what is stored, just before the fences.
        is_fenced: Whether arithmetic is kept from being changed by XLA, as `fences.py` describes.
        patches_bits: Whether the arrays that `storage_plan.py` picks are stored as bits.
        prepared_bytes: The most memory that the results of a preparation may take.
        buffer_memory: The kind of memory that remote buffers live in.
        takes_addresses: Whether state of so many entries, and bytes in all, can be given as a table
            of addresses.
        pins_downloads: Whether large arrays reach the host faster through its pinned memory.
        shares_host_memory: Whether the devices' memory is ordinary memory of the host.
        connects_late: Whether a group of devices connects only at its first collective.
        drops_labels: Whether a program for one device compiles without its arguments' labels.
        matmul_precision: JAX's name for the precision of float32 products.
        xla_options: Gives the options that XLA needs for a traced program.
        code_in: Gives the machine code of the kernels that a traced program calls, by name.
        link: Makes such code known to XLA, before an executable that calls it is loaded.
    """

    name: str
    early: tuple[Pass, ...] = ()
    fuse: Callable[[Function, Sequence[Kernel], int], Function] = lambda main, kernels, fold: main
    late: tuple[Pass, ...] = ()
    amend: Callable[[Step, Function], Function] = lambda step, formula: formula
    layouts: tuple[Pass, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    memory: tuple[Pass, ...] = ()
    is_fenced: bool = False
    patches_bits: bool = False
    prepared_bytes: int = 0
    buffer_memory: str = DEVICE_MEMORY
    takes_addresses: Callable[[int, int], bool] = lambda entries, size: False
    pins_downloads: bool = False
    shares_host_memory: bool = False
    connects_late: bool = False
    drops_labels: bool = False
    matmul_precision: str | None = None
    xla_options: Callable[[Any], dict[str, Any]] = lambda jaxpr: {}
    code_in: Callable[[Any], dict[str, bytes]] = lambda jaxpr: {}
    link: Callable[[dict[str, bytes]], None] = lambda code: None

    @property
    def has_vendor_kernels(self) -> bool:
        """Whether any kernel is a vendor's."""
        return any(kernel.is_vendor for kernel in self.kernels)

    def without_vendor_kernels(self) -> "Target":
        """Return the target that leaves all to XLA."""
        kernels = tuple(kernel for kernel in self.kernels if not kernel.is_vendor)
        return replace(self, name=f"{self.name}-plain", kernels=kernels)
