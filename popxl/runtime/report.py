"""What a Session compiled, and what running it costs."""

import math
from dataclasses import dataclass

from popxl._base.amounts import with_prefix
from popxl.core.ir import Buffer
from popxl.lowering.computation import Computation
from popxl.lowering.functionalise.scope import Register
from popxl.lowering.replicas.axes import array_shape
from popxl.lowering.target import Target
from popxl.runtime.compile.compiler import Executable
from popxl.xla.flops import count_flops


@dataclass(frozen=True)
class Report:
    """The result of `Session.report`. Amounts are totals over all replicas and devices.

    Attributes:
        placement: How the replicas are laid over the devices.
        device: The kind of those devices.
        cache_hit: Whether the executable came from the cache.
        compile_seconds: The time that it took to trace and compile, or to load.
        flops: An estimate of the floating-point operations in one run. A multiply-add is two, an
            elementwise function is one for each element, a `repeat` counts every iteration, and a
            `conditional` its dearer branch. A `repeat_while`, or a `while_loop` in a custom op,
            counts once.
        variable_bytes: The device copies of the variables that are not remote and that ops use.
        remote_buffer_bytes: The remote buffers that ops use, with the variables in them.
        temporary_bytes: What XLA allocates during a run, besides the outputs.
        prepared_bytes: The copies of weights that a CPU has laid out for its products.
    """

    placement: str
    device: str
    cache_hit: bool
    compile_seconds: float
    flops: int
    variable_bytes: int
    remote_buffer_bytes: int
    temporary_bytes: int
    prepared_bytes: int = 0

    def __str__(self) -> str:
        source = "loaded from the cache" if self.cache_hit else "compiled"
        rows = {
            "Placement": f"{self.placement} ({self.device})",
            "Executable": f"{source} in {self.compile_seconds:.2f} s",
            "One run": with_prefix(self.flops, "FLOP"),
            "Variables": with_prefix(self.variable_bytes, "B"),
            "Remote buffers": with_prefix(self.remote_buffer_bytes, "B"),
            "Temporaries": with_prefix(self.temporary_bytes, "B"),
        }
        if self.prepared_bytes:
            rows["Prepared"] = with_prefix(self.prepared_bytes, "B")
        return "\n".join(f"{label:16}{text}" for label, text in rows.items())


def report_on(computation: Computation, executable: Executable) -> Report:
    """Return the report on `executable`. This traces the program."""
    lowered, devices = computation.lowered, computation.lowered.placement.devices
    sizes = {True: 0, False: 0}
    for location, temp in lowered.state:
        if location is Register.STOP:  # That is the host's own.
            continue
        size = math.prod(array_shape(temp)) * temp.dtype._native.itemsize
        sizes[isinstance(location, Buffer)] += devices * size
    # The arithmetic that a target's rewrites add or save is not the program's own.
    as_written = Computation(lowered, computation.mesh, Target("plain"))
    return Report(
        placement=str(lowered.placement),
        device=computation.mesh.devices.flat[0].device_kind,
        cache_hit=executable.cache_hit,
        compile_seconds=executable.seconds,
        flops=devices * count_flops(as_written.trace("popxl").jaxpr),
        variable_bytes=sizes[False],
        remote_buffer_bytes=sizes[True],
        temporary_bytes=devices * executable.temporary_bytes,
        prepared_bytes=executable.prepared_bytes,
    )
