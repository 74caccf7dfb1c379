"""The liberties that a GPU takes inside one op's own formula, where the rules for values allow."""

import math
from collections.abc import Sequence

from jax import lax

from popxl import dtypes
from popxl.core.op import ops_in
from popxl.lowering.replicas.linearity import HALVES
from popxl.ops._shared.precision import APPROXIMATING
from popxl.ops.attention import _attention
from popxl.ssa.ir import Function, Step, Temp
from popxl.ssa.rewrite import Pattern, Rewriter, pattern, rewrite
from popxl.targets.attention.chain import forward_op
from popxl.targets.attention.form import Form
from popxl.xla.fences import simplify_numbers
from popxl.xla.primitives import BROADCAST, DOT, INEXACT, LITERAL, MUL, REDUCE_SUM, Bindable
from popxl.xla.tracing import apply


def amend(step: Step, formula: Function) -> Function:
    """Return the primitives to use for `step`."""
    is_fused = isinstance(step.attrs.get("form"), Form)
    patterns = []
    if is_fused or any(op in APPROXIMATING for op in (step.op, *ops_in(step.attrs))):
        formula = simplify_numbers(formula)
        patterns += [_loose, _scaled_before_the_sum]
    if (is_fused or _attention in (step.op, forward_op(step))) and step.inputs[0].dtype in HALVES:
        patterns.append(_on_tensor_cores(step.inputs[0].dtype))
    return rewrite(formula, *patterns) if patterns else formula


@pattern(*INEXACT)
def _loose(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """The GPU's own instructions err by up to two units in the last place."""
    assert isinstance(step.op, Bindable)
    if step.outputs[0].dtype is not dtypes.float32:
        return None
    return rewriter.emit_all(step.op.loose(), step.inputs, step.outputs, step.attrs)


@pattern(MUL)
def _scaled_before_the_sum(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    """A norm's mean over a power of two is then a reduction's result, and takes no kernel more."""
    sums, factor = step.inputs
    literal, view = rewriter.made_by(factor, LITERAL), rewriter.made_by(sums, BROADCAST)
    reduction = rewriter.made_by(view.inputs[0] if view else sums, REDUCE_SUM)
    if not (literal and reduction) or factor.shape or factor.dtype is not dtypes.float32:
        return None
    if math.frexp(literal.attrs["data"])[0] != 0.5:
        return None
    means = rewriter.copy(reduction, apply(rewriter, lax.mul, *reduction.inputs, factor))
    return rewriter.copy(view, means) if view else means


def _on_tensor_cores(half: dtypes.dtype) -> Pattern:
    """Multiply an attention's operands in their own type, and sum in float32, as cuDNN does.

    That rounds only the probabilities and the gradient of the scores. The rest was widened.
    """

    @pattern(DOT)
    def narrow_product(rewriter: Rewriter, step: Step) -> Sequence[Temp]:
        narrow = [
            apply(rewriter, lax.convert_element_type, x, new_dtype=half._native)[0]
            for x in step.inputs
        ]
        attrs = step.attrs | {"preferred_element_type": step.outputs[0].dtype._native}
        return rewriter.emit_all(step.op, narrow, step.outputs, attrs)

    return narrow_product
