"""The one way for a target to put code of its own in place of an op or a primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from popxl.errors import PopartInternalError
from popxl.lowering.preparation import Fixed, fixed_temps
from popxl.ssa.ir import AnyOp, Function, Step, Temp
from popxl.ssa.listing import step_name, type_text
from popxl.ssa.rewrite import Pattern, Rewriter, rewrite
from popxl.xla.control_flow import is_own_site
from popxl.xla.tracing import apply
from popxl.xla.types import aval_of

Reads = Callable[[Rewriter, Step], tuple[Sequence[Temp], dict[str, Any]]]


@dataclass(frozen=True)
class Kernel:
    """Another way to compute something. The op's own stays its definition, and its fallback.

    Attributes:
        implements: An op, or the name of a primitive. A primitive's kernel also reaches gradients
            and custom ops, and sees the shapes of the whole fold.
        compute: A JAX function that is called as the op's own is.
        applies: Takes the same arguments, with types in place of arrays.
        reads: For a primitive, gives other operands and attributes than the step's own, such as
            what an operand is a transpose of.
        takes_the_fold: `compute` is called as that of a `FoldOp` is, though the op is none.
        is_vendor: It is code from outside XLA, which a setting or a failure to compile turns off.
        is_required: A value would be wrong without it, so its failure is an error. Any other is for
            speed, and stays out of an op's own loops, which its barriers would slow down.
    """

    implements: AnyOp | str
    compute: Callable[..., Any]
    applies: Callable[..., Any] = lambda *types, **attrs: True
    reads: Reads = lambda rewriter, step: (step.inputs, step.attrs)
    takes_the_fold: bool = False
    is_vendor: bool = False
    is_required: bool = False

    @property
    def name(self) -> str:
        """What messages call it."""
        return getattr(self.compute, "func", self.compute).__name__.lstrip("_")


def with_primitive(rewriter: Rewriter, step: Step) -> tuple[Sequence[Temp], dict[str, Any]]:
    """The `reads` of a kernel that applies the `primitive` itself, with its `attrs`."""
    return step.inputs, {"primitive": step.op, "attrs": step.attrs}


def select_kernels(
    main: Function, kernels: Sequence[Kernel], are_required: bool, fixed: Fixed | None = None
) -> Function:
    """Replace each primitive by the first of its kernels of that kind that applies."""
    patterns = [
        _pattern(kernel)
        for kernel in kernels
        if isinstance(kernel.implements, str) and kernel.is_required == are_required
    ]
    if not patterns:
        return main
    skips = None if are_required else is_own_site
    return rewrite(main, *patterns, skips=skips, known={fixed_temps: fixed or {}})


def require_types(step: Step, found: Sequence[Temp], wanted: Sequence[Temp]) -> None:
    """Raise unless the code for `step` has given what the rest of the program was built on."""
    if [(t.shape, t.dtype._native) for t in found] != [(t.shape, t.dtype._native) for t in wanted]:
        raise PopartInternalError(
            f"{step.node}: `{step_name(step)}` was declared to give {[*map(type_text, wanted)]}, "
            f"but gave {[*map(type_text, found)]}."
        )


def _pattern(kernel: Kernel) -> Pattern:
    def match(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        operands, attrs = kernel.reads(rewriter, step)
        if not kernel.applies(*map(aval_of, operands), **attrs):
            return None
        outputs = apply(rewriter, kernel.compute, *operands, **attrs)
        require_types(step, outputs, step.outputs)
        return outputs

    return Pattern(match, kernel.name, (kernel.implements,), is_for_speed=not kernel.is_required)
